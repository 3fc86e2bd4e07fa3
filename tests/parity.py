"""Runs a checkpoint in a chosen layout, and compares it with plain transformers."""

import contextlib
from dataclasses import dataclass, replace
from itertools import cycle, islice
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from outsize.job import Preparation
from outsize.model.chunk import Chunk, Span
from outsize.options import Options
from outsize.planner.plan import Tier
from outsize.planner.planner import RING_SLOTS
from outsize.reporter import Reporter

TOLERANCE = 1e-4
NEW_TOKENS = 6
CONTEXT = 96
PROMPTS = [
    torch.randint(3, 140, (length,), generator=torch.Generator().manual_seed(length)).tolist()
    for length in (37, 45, 11)
]


@dataclass(frozen=True)
class Placement:
    tiers: tuple[Tier, ...] = (Tier.RAM,)  # dealt out to the slabs in turn
    chunk_tokens: int = CONTEXT
    chunks_per_pass: int = 1
    io: str = "direct"


RESIDENT = Placement()
STREAMED = Placement((Tier.DISK,))
CHUNKED = Placement((Tier.DISK, Tier.RAM, Tier.DISK), chunk_tokens=9, io="cached")
LAYER_MAJOR = Placement((Tier.DISK, Tier.DISK, Tier.RAM), chunk_tokens=9, chunks_per_pass=3)
PLACEMENTS = RESIDENT, STREAMED, CHUNKED, LAYER_MAJOR


def prepare(folder, gpu=None, slab_bytes=13_000, **options):
    """Slabs are made small enough to cut every matrix of a tiny model."""
    options = Options(**{"dtype": "float32", "context": CONTEXT} | options)
    with (
        mock.patch("outsize.job.slab_bytes", return_value=slab_bytes),
        mock.patch("outsize.job.choose_accelerator", return_value=gpu),
    ):
        return Preparation(folder, options, Reporter())


def start(preparation, plan, placement):
    slots = RING_SLOTS + max(map(len, preparation.blueprint.block_slabs.values())) * (placement.chunks_per_pass > 1)
    layout = replace(
        plan.layout,
        homes=tuple(islice(cycle(placement.tiers), len(plan.layout.homes))),
        chunk_tokens=placement.chunk_tokens,
        chunks_per_pass=placement.chunks_per_pass,
        ram_slots=RING_SLOTS if preparation.gpu else slots,
        vram_slots=slots if preparation.gpu else 0,
        io=placement.io,
    )
    return contextlib.closing(preparation.start(replace(plan, layout=layout)))


@torch.no_grad()
def reference(model, prompt):
    """transformers' greedy tokens, and its logits after every token of the prompt and the answer."""
    ids = torch.tensor([prompt])
    logits = model(ids).logits[0]
    model.generation_config = GenerationConfig()
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False, output_logits=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    return output.sequences[0, len(prompt) :].tolist(), torch.cat([logits[:-1], *output.logits])


def greedy(engine, prompt):
    tokens, logits = list(prompt), [engine.logits(prompt, len(prompt))]
    for _ in range(NEW_TOKENS - 1):
        tokens.append(int(logits[-1][-1].argmax()))
        logits.append(engine.logits(tokens))
    return [*tokens[len(prompt) :], int(logits[-1][-1].argmax())], torch.cat(logits)


def assert_close(logits, expected, tolerance=TOLERANCE):
    error = float((logits - expected).abs().max())
    assert error <= tolerance, f"logits differ from transformers' by {error:.1e}"


def assert_parity(preparation, references, placements=PLACEMENTS):
    """All the prompts go through the last engine, so that anything left over from an earlier one shows."""
    plan = preparation.plan()
    for placement in placements:
        with start(preparation, plan, placement) as engine:
            prompts = PROMPTS if placement is placements[-1] else PROMPTS[:1]
            for prompt, (expected_tokens, expected_logits) in zip(prompts, references, strict=False):
                tokens, logits = greedy(engine, prompt)
                assert_close(logits, expected_logits)
                assert tokens == expected_tokens


def assert_packs(preparation, references):
    """Two sequences at different positions share each chunk, on pages that interleave."""
    prompts, cuts = (PROMPTS[0], PROMPTS[2]), (20, 3)
    with start(preparation, preparation.plan(), STREAMED) as engine:
        histories, rows = [engine._network.new_history() for _ in prompts], [[], []]
        for second_half in (False, True):
            spans = []
            for prompt, cut, history in zip(prompts, cuts, histories, strict=True):
                first, stop = (cut, len(prompt)) if second_half else (0, cut)
                engine._pages.resize(history.pages, stop)
                spans.append(Span(history, prompt[first:stop], first, len(prompt), stop - first))
            [logits] = engine._scheduler.run([Chunk(tuple(spans))])
            for kept, part in zip(rows, logits.split([span.num_logits for span in spans]), strict=True):
                kept.append(part)
    for prompt, kept, (_, expected) in zip(prompts, rows, references[::2], strict=True):
        assert_close(torch.cat(kept), expected[: len(prompt)])


def assert_folder_matches(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    assert_parity(prepare(folder), [reference(model, prompt) for prompt in PROMPTS])
