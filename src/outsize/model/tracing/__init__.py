"""Runs a model on fake tensors, to learn what a forward step uses and how much memory it takes."""
