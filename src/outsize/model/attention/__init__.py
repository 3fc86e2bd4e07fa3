"""Attention over our KV cache, in the place of the model's own."""
