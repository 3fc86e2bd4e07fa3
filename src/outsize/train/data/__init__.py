"""Turns files and datasets into shuffled rows of tokens for training, in bounded memory.

`factory` opens a `source`, which gives `documents`. `packing` tokenizes those into rows, and
`token_dataset`, the entry point, shuffles the rows and holds some out for validation.
"""
