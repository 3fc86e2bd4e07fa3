"""Allocates the memory that a plan lays out, and moves weights and KV pages between its tiers.

A matmul enters at weights/weight_ops.py, and attention reads keys through kv_cache/kv_cache.py.
"""
