"""Devices, kernels, and measurements of this machine."""
