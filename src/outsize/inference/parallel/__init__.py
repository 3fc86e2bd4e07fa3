"""Chooses how several ranks share a model, and leads their forward steps from rank 0."""
