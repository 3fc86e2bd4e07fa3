"""Carries out --quantize: rounds a model's matrices to ggml's block formats, once, into a cache.

`scheme` chooses each matrix's format, `layout` gives it a location in the cache file, `encode`
rounds it, and `cache` builds and checks the file. A model that has no weights gets a layout too, so
that it can be planned, or run with random ones.
"""
