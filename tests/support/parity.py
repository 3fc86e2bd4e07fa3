"""Runs a checkpoint in a chosen layout, and compares it with plain transformers."""

import contextlib
from dataclasses import dataclass, replace
from itertools import cycle, islice
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from outsize.inference.parallel.rank_pool import RankPool
from outsize.inference.request import Request
from outsize.inference.request_factory import make_request
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup import setup
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.workload import Workload
from outsize.model.compatibility import ExecutionMode
from outsize.options import Options
from outsize.planner import experts
from outsize.planner.inputs import ShardSpec
from outsize.planner.kv import PAGE_TOKENS
from outsize.planner.plan import PAGE_BYTES, ExpertPool, Tier
from outsize.planner.planner import RING_SLOTS
from outsize.planner.speculation import MAX_TOKENS
from outsize.utils.integers import round_up
from outsize.utils.reporter import Reporter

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
    kv_tiers: tuple[Tier, ...] = ()  # and these to the KV cache's layers
    attends_on_cpu: bool = False
    cpu_tokens: int = 0
    expert_slots: int | None = None  # in RAM, if not the share that RAM has of the slabs


RESIDENT = Placement()
STREAMED = Placement((Tier.DISK,))
CHUNKED = Placement((Tier.DISK, Tier.RAM, Tier.DISK), chunk_tokens=9, io="cached")
LAYER_MAJOR = Placement(
    (Tier.DISK, Tier.DISK, Tier.RAM), 9, 3, kv_tiers=(Tier.DISK, Tier.RAM, Tier.DISK)
)
SPILLED = Placement((Tier.DISK, Tier.RAM), chunk_tokens=24, kv_tiers=(Tier.DISK,))
PLACEMENTS = RESIDENT, STREAMED, CHUNKED, LAYER_MAJOR


class Recorder(Request):
    """Decodes greedily, and keeps the logits after every token from `first_logit` on."""

    def __init__(self, prompt, new_tokens=NEW_TOKENS, first_logit=0):
        super().__init__(prompt, first_logit % len(prompt), len(prompt) + new_tokens - 1)
        self.logits = torch.empty(0)

    def process_logits(self, logits):
        self.logits = torch.cat([self.logits, logits.to("cpu", torch.float32)])
        self.first_logit += len(logits)
        if self.first_logit == len(self.token_ids):
            self.token_ids.append(int(self.logits[-1].argmax()))
            self.is_finished = len(self.token_ids) > self.max_num_tokens

    @property
    def answer(self):
        return self.token_ids[self.prompt_tokens :]


def prepare(folder, gpu=None, slab_bytes=13_000, workers=None, **options):
    """Slabs are made small enough to cut every matrix of a tiny model."""
    options = Options(
        **{"dtype": "float32", "context": CONTEXT, "ranks": workers and workers.place.world_size}
        | options
    )
    with (
        mock.patch("outsize.inference.startup.traces.slab_bytes", return_value=slab_bytes),
        mock.patch("outsize.inference.startup.environment.choose_accelerator", return_value=gpu),
    ):
        prepared = setup.prepare(folder, options, Reporter())
        return EngineBuilder(prepared, RankPool(workers)).with_options(options)


def start(builder, placement, rows=1, batch=None):
    """An engine for any `rows` prompts, of which `batch` run at once."""
    workload = replace(Workload.any_prompt(builder.setup.options.context), rows=rows)
    with mock.patch("outsize.planner.batch_size._BATCHES", (batch or rows,)):
        plan = builder.plan(workload)
    members = tuple(
        member._replace(plan=_placed(member.plan, builder, placement, rows, _part(builder, member)))
        for member in plan.layout.members
    )
    whole = ShardSpec(has_mtp_head=plan.layout.has_mtp_head)
    own_part = _part(builder, members[0]) if members else builder.setup.shard(whole)
    plan = _placed(plan, builder, placement, rows, own_part)
    return contextlib.closing(
        builder.start(replace(plan, layout=replace(plan.layout, members=members)))
    )


def _part(builder, member):
    traced_model = builder.setup.traced_model
    return traced_model.for_shard(member.shard_spec) if traced_model.expert_layers else traced_model


def _expert_pools(shapes, placement, tier):
    """A tier's cache holds the share of the experts that it has of the slabs."""
    share = placement.tiers.count(tier) / len(placement.tiers)
    if not shapes or not share:
        return ()
    if share == 1 and not placement.expert_slots:
        return experts.make_pools(shapes, experts.complete_bytes(shapes))
    slot_bytes = round_up(max(shape.padded_slot_bytes for shape in shapes), PAGE_BYTES)
    num_slots = placement.expert_slots or int(share * sum(shape.num_experts for shape in shapes))
    return (ExpertPool(tuple(range(len(shapes))), slot_bytes, max(num_slots, experts.MIN_SLOTS)),)


def _placed(plan, builder, placement, rows, traced_model):
    shapes = [layer.shape() for layer in traced_model.expert_layers]
    block_slabs = max(map(len, builder.setup.traced_model.block_slabs.values())) * (
        2 if builder.setup.options.ranks else 1
    )
    slots = RING_SLOTS + block_slabs * (placement.chunks_per_pass > 1)
    kv = plan.layout.kv
    kv_tiers = tuple(islice(cycle(placement.kv_tiers or kv.tiers), len(kv.tiers)))
    layout = replace(
        plan.layout,
        tiers=tuple(islice(cycle(placement.tiers), len(plan.layout.tiers))),
        chunk_tokens=placement.chunk_tokens,
        chunks_per_pass=placement.chunks_per_pass,
        pass_tokens=placement.chunk_tokens * placement.chunks_per_pass,
        ram_slots=RING_SLOTS if builder.setup.environment.gpu else slots,
        vram_slots=slots if builder.setup.environment.gpu else 0,
        io=placement.io,
        ram_experts=_expert_pools(shapes, placement, Tier.RAM),
        vram_experts=_expert_pools(shapes, placement, Tier.VRAM),
        cpu_tokens=placement.cpu_tokens,
        guesses=plan.layout.guesses if placement.chunk_tokens >= MAX_TOKENS else None,
        depth=plan.ranks if plan.parallel == "pipeline" else 1,
        kv=replace(
            kv, tiers=kv_tiers, block_pages=min(rows, 3), attends_on_cpu=placement.attends_on_cpu
        ),
    )
    return replace(plan, layout=layout)


def run(engine, *requests):
    for request in requests:
        engine.add(request)
    while not engine.is_idle:
        engine.step()
    assert not any(request.error for request in requests)
    return requests[0] if len(requests) == 1 else requests


@torch.no_grad()
def reference(model, prompt):
    """Return transformers' greedy tokens, and its logits after every token."""
    ids = torch.tensor([prompt])
    logits = model(ids).logits[0]
    model.generation_config = GenerationConfig()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[0, len(prompt) :].tolist(), torch.cat([logits[:-1], *output.logits])


def assert_close(logits, expected, tolerance=TOLERANCE):
    error = float((logits - expected).abs().max())
    assert error <= tolerance, f"logits differ from transformers' by {error:.1e}"


def assert_matches(recorder, reference):
    assert_close(recorder.logits, reference[1][-len(recorder.logits) :])
    assert recorder.answer == reference[0]


def assert_parity(builder, references, placements=PLACEMENTS):
    """All the prompts go through the last engine, so that anything left over from an earlier one
    shows.
    """
    for placement in placements:
        with start(builder, placement) as engine:
            prompts = PROMPTS if placement is placements[-1] else PROMPTS[:1]
            for prompt, expected in zip(prompts, references, strict=False):
                assert_matches(run(engine, Recorder(prompt)), expected)


def assert_batches(builder, references, placement=SPILLED):
    """Sequences at different positions share each chunk.

    The last two can start from the first's prefix.
    """
    with start(builder, placement, rows=5, batch=3) as engine:
        recorders = [Recorder(PROMPTS[index]) for index in (2, 1, 0)] + [
            Recorder(PROMPTS[0], first_logit=-1) for _ in "ab"
        ]
        for recorder, index in zip(run(engine, *recorders), (2, 1, 0, 0, 0), strict=True):
            assert_matches(recorder, references[index])
        model = engine.runner.inference_model
        is_repeatable = not (model.depends_on_length or builder.setup.options.evicts)
        if model.mode is ExecutionMode.PACKED and is_repeatable:
            assert recorders[-1].reused_tokens >= PAGE_TOKENS, "a shared prefix was computed again"


def assert_rejected_drafts(builder, reference):
    """Each step verifies one right draft token, and then two wrong ones."""
    prompt = PROMPTS[0]
    answer, expected_logits = reference
    right_ids = [*prompt, *answer, 0]

    def propose(root, token_ids, max_depth):
        node = root
        for token in [right_ids[len(token_ids)], 1, 2][:max_depth]:
            node = node.add_child(token, "test", 0.99)

    params = SamplingParams(max_new_tokens=NEW_TOKENS, ignore_eos=True)
    request = make_request(builder.setup, prompt, params)
    with (
        mock.patch("outsize.inference.speculative.speculator.add_ngrams", propose),
        mock.patch.object(request, "process_logits", wraps=request.process_logits) as spy,
        start(builder, replace(SPILLED, chunk_tokens=MAX_TOKENS)) as engine,
    ):
        run(engine, request)
        has_drafted = engine.runner.executor.num_steps < NEW_TOKENS
        may_draft = len(prompt) + 2 < engine.runner.inference_model.plain_length
    assert_close(
        torch.cat([call.args[0] for call in spy.mock_calls]), expected_logits[-NEW_TOKENS:]
    )
    assert has_drafted or not may_draft, "no draft token was verified"


def assert_folder_matches(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    assert_parity(prepare(folder), [reference(model, prompt) for prompt in PROMPTS])
