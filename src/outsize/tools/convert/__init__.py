"""Writes any checkpoint that outsize reads as standard safetensors, a few MiB at a time."""
