"""Matmul and attention: native on the CPU, and through PyTorch on a GPU or where nothing was compiled."""
