"""Drives chunks through the model."""
