"""Well-known machines and models, as data, for planning without having them at hand.

Nothing in this package imports torch.
"""
