"""Runs transformers' own models, built on the meta device, on our weights, cache and kernels.

This is the only package that uses transformers' internals. A forward step goes through it so:

    inference_model.py      calls the model's own forward on a chunk of tokens
    ops.py                  catches each use of a large weight, and names the ops that we supply
    loaded_ops.py           carries out those ops; matmuls go on to memory/weights/weight_ops.py
    experts.py              runs the experts that the router chose, and has only those read
    attention/interface.py  stands in for the model's attention function
    attention/paged.py      writes keys and values to their pages, and attends over them

Before any weight is read, traced_model.py runs the same forward on fake tensors for the planner.
"""
