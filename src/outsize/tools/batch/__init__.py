"""Pushes a file of prompts through a model, into a file of results that a later run can continue."""
