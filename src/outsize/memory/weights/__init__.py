"""The weights: where each slab is stored, and the operations that use it."""
