"""Measures outsize's speed beside its peers, and its peak memory from outside. Linux only.

docs/benchmarks.md has the results, and the `make` target for each script. The scripts share:

    commands.py     outsize's own commands, with the flags that every benchmark gives them
    peers.py        the programs that it is compared with
    measure.py      the peak and the disk reads of one process, and control of the page cache
    jobs.py         the same for several processes
    checkpoints.py  the models, downloaded or written with random weights
    report.py       the tables
"""
