"""Rounds a model's matrices to block formats, once, into a cache. Also imagines them so where there are no weights."""
