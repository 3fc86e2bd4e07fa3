"""Turns files and datasets into shuffled rows of tokens for training, in bounded memory.

`factory` opens a `source`, whose records `shapes` turns into `documents`. `encoding` tokenizes
those, and `packing` makes rows of them. `token_dataset`, the entry point, shuffles the rows and
holds some out for validation. `survey` checks the data before the first step.
"""
