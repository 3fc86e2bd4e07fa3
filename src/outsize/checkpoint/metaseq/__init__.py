"""Checkpoints of metaseq (OPT and BlenderBot 3), seen in place as transformers' `opt`."""
