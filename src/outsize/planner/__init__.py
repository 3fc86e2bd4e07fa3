"""Turns a model's shapes, a job, the hardware and a memory budget into a plan.

Planning is pure arithmetic: it does no I/O, makes no tensors and keeps no global state. Start with
`planner.py` for inference on one device, `parallel.py` for several, and `training/` for training.
"""
