"""Matmul and attention: native on the CPU, cuBLAS and Triton on a GPU, or else plain PyTorch."""
