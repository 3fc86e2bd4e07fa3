"""Reads metaseq's checkpoints (OPT and BlenderBot 3) in place, as transformers' `opt`.

A checkpoint is one or more *parts*: a .pt file for each rank of the tensor-parallel job that
trained it.
"""
