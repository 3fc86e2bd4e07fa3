"""Reads quantized safetensors: GPTQ, AWQ, FP8, FP4, compressed-tensors, bitsandbytes and others.

Each method has a reader in a module of its own, and `methods.py` lists them. A reader takes the
tensors that stand for each matrix out of `RawTensors`, and describes them as one layout,
which is a `ScaledLayout` for all but bitsandbytes.

A matrix's *levels* are its quantized numbers, before any zero point or scale is applied.
"""
