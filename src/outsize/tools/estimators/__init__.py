"""Estimates what other engines allocate for a job, and finds the flags that make it fit.

Nothing in this package imports torch.
"""
