"""Decodes the blocks of GGUF files in plain PyTorch, on any device.

A value is its *level* (a small number) times a scale, in some formats less a minimum. Every decoder
takes bytes of shape [blocks, bytes per block], and its docstring lists a block's bytes.
"""
