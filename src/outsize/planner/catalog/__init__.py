"""Machines and models that are not here, as data. Nothing in this package imports torch."""
