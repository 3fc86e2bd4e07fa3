"""Ratios beside peers, and peaks measured from outside. Linux only; see docs/benchmarks.md."""
