"""The KV cache: its pages, and the tiers that they spill to."""
