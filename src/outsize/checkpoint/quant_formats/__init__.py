"""Quantized safetensors: the tensors that stand for each matrix become one packed weight."""
