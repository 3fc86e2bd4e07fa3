"""Replays the experts that a model chose through outsize's cache, and an LRU for each layer.

python -m benchmarks.routing TRACE.json.gz...

A trace is a gzipped JSON object. `experts` is how many a layer has, and `tokens[token][layer]`
lists those that were chosen. Both caches start with the same experts, spread evenly.
"""

import gzip
import json
import sys
from pathlib import Path
from statistics import mean

import numpy as np

from benchmarks import report
from outsize.memory.experts.policy import NO_SLOT, ExpertCachePolicy
from outsize.planner.plan import ExpertPool

_SHARES = (0.1, 0.25, 0.5)

Tokens = list[list[list[int]]]


def count_misses(tokens: Tokens, num_experts: int, share: float) -> tuple[int, int]:
    """Return the misses of outsize's cache and of the LRUs, when each holds `share` of all."""
    num_layers = len(tokens[0])
    pool = ExpertPool(tuple(range(num_layers)), 1, round(share * num_layers * num_experts))
    policy = ExpertCachePolicy([num_experts] * num_layers, [pool])
    policy.fill()
    lrus = [np.flatnonzero(slots != NO_SLOT).tolist() for slots in policy.slots]
    ours = theirs = 0
    for by_layer in tokens:
        for layer, chosen in enumerate(by_layer):
            ours += _use_policy(policy, layer, chosen)
            theirs += _use_lru(lrus[layer], chosen)
    return ours, theirs


def _use_policy(policy: ExpertCachePolicy, layer: int, chosen: list[int]) -> int:
    policy.record(layer, np.bincount(chosen, minlength=policy.slots.shape[1]), num_tokens=1)
    missing = policy.pin(layer, chosen)
    policy.admit(layer, missing)
    policy.is_pinned[:] = False
    return len(missing)


def _use_lru(held: list[int], chosen: list[int]) -> int:
    """Update a list of experts, the one used longest ago first. It never evicts a chosen one."""
    missing = [expert for expert in chosen if expert not in held]
    held.sort(key=lambda expert: expert in chosen)
    for expert in missing:
        if held and held[0] not in chosen:
            del held[0]
            held.append(expert)
    return len(missing)


def main(paths: list[Path]) -> None:
    """Print each cache's misses for a token."""
    rows = []
    ratios = []
    for path in paths:
        trace = json.loads(gzip.decompress(path.read_bytes()))
        num_tokens = len(trace["tokens"])
        for share in _SHARES:
            ours, theirs = count_misses(trace["tokens"], trace["experts"], share)
            ratios.append(ours / theirs)
            misses = [f"{count / num_tokens:.1f}" for count in (ours, theirs)]
            rows.append([path.name, f"{share:.0%}", *misses, f"{ratios[-1]:.2f}x"])
    report.print_table(("Trace", "Share held", "outsize", "LRU by layer", "Ratio"), rows)
    print(f"The mean ratio is {mean(ratios):.3f}.")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
