"""Attention over our KV cache, which replaces the model's own."""
