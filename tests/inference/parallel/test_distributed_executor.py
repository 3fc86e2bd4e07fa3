"""A model on several ranks, in real processes over Gloo, against plain transformers."""

from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch

from outsize.backend.device import cuda
from outsize.distributed.connect import connect
from outsize.errors import InputError
from outsize.inference.startup.workload import Workload
from outsize.planner.plan import Tier
from outsize.utils.reporter import Reporter
from tests.inference.speculative import test_speculation as speculation
from tests.support import metaseq, parity, tiny, worker_groups
from tests.support.gpu_double import GpuDouble
from tests.support.parity import PROMPTS, Placement, Recorder

_TWELVE_HEADS = {"hidden_size": 96, "num_attention_heads": 12}  # which divide by 2, 3 and 4
_SHAPES = {
    "opt": _TWELVE_HEADS | {"ffn_dim": 101},
    "mpt": {"d_model": 96, "n_heads": 12},
    "llama": _TWELVE_HEADS | {"num_attention_heads": 24, "num_key_value_heads": 12, "head_dim": 4},
    "mixtral": _TWELVE_HEADS
    | {"num_key_value_heads": 1, "head_dim": 8},  # so every rank keeps the same key head
}
_ONE_UNSHARED = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
}
_ON_GPUS = Placement((Tier.VRAM, Tier.DISK, Tier.RAM), 9, 3, kv_tiers=(Tier.RAM, Tier.VRAM))


def saved(model_type, folder, **changes):
    model = tiny.save_tiny(model_type, folder, **changes)
    return folder, [parity.reference(model, prompt) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [saved(name, tmp_path_factory.mktemp(name), **shape) for name, shape in _SHAPES.items()]


@pytest.fixture(scope="module")
def pair():
    with worker_groups.started(2) as workers:
        yield workers


def assert_every_split_matches(workers, models):
    for folder, references in models:
        for parallel in ("pipeline", "tensor"):
            worker_groups.assert_split_matches(workers, folder, references, parallel)


def test_two_ranks(pair, models):
    assert_every_split_matches(pair, models)


@pytest.mark.slow
def test_three_ranks(models):
    with worker_groups.started(3) as workers:
        assert_every_split_matches(workers, models)


@pytest.mark.slow
def test_four_ranks_and_metaseq_in_any_number_of_parts(models, tmp_path):
    expected = parity.reference(opt := metaseq.tiny_opt(num_hidden_layers=4), PROMPTS[2])
    with worker_groups.started(4) as workers:
        assert_every_split_matches(workers, models)
        for kind in metaseq.KINDS:
            for parts in (1, 2, 8):
                path = metaseq.write(opt, tmp_path / f"{kind}-{parts}", kind, parts)
                parallel = "pipeline" if (kind, parts) == ("model_parallel", 2) else "tensor"
                with parity.start(
                    parity.prepare(path, workers=workers, parallel=parallel), parity.SPILLED
                ) as engine:
                    parity.assert_close(
                        parity.run(engine, Recorder(PROMPTS[2], 2)).logits, expected[1][:12]
                    )


@pytest.mark.parametrize(
    ("model_type", "parallel", "shape"),
    [
        pytest.param("qwen3_next", "tensor", {}, marks=pytest.mark.slow),
        ("lfm2", "pipeline", {}),
        ("gemma4_text", "pipeline", _ONE_UNSHARED),
    ],
)
def test_own_caches_and_shared_keys(pair, model_type, parallel, shape, tmp_path):
    worker_groups.assert_split_matches(pair, *saved(model_type, tmp_path, **shape), parallel)


@pytest.mark.parametrize(
    ("model_type", "parallel"), [("llama", "tensor"), ("llama", "pipeline"), ("lfm2", "pipeline")]
)
def test_guesses_are_verified_by_all_ranks(pair, model_type, parallel, tmp_path):
    model = speculation.save_pair(model_type, tmp_path)
    builder = parity.prepare(
        tmp_path / "model", workers=pair, parallel=parallel, draft=tmp_path / "draft"
    )
    [own], draft_trees = speculation.answer(builder, PROMPTS[2:])
    assert own.token_ids == speculation.greedy(model, PROMPTS[2]) and len(draft_trees) < 20


def test_an_adapter_is_sliced_with_its_matrices(pair, tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.save_tiny("llama", tmp_path / "model"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    references = [parity.reference(adapted.merge_and_unload(), PROMPTS[0])]
    builder = parity.prepare(
        tmp_path / "model", workers=pair, parallel="tensor", adapter=tmp_path / "adapter"
    )
    parity.assert_parity(builder, references, [parity.STREAMED])


@pytest.mark.parametrize("parallel", ["tensor", "pipeline"])
def test_eviction_keeps_what_one_rank_does(pair, llama, parallel):
    results = []
    for options in ({}, {"workers": pair, "parallel": parallel}):
        with parity.start(parity.prepare(llama, kv_keep=12, **options), parity.RESIDENT) as engine:
            results.append(parity.run(engine, Recorder(PROMPTS[0])).logits)
    parity.assert_close(*results)


def test_each_rank_holds_and_reads_only_its_slice(pair, llama):
    def bytes_of(**options):
        builder = parity.prepare(llama, **options)
        plan = builder.plan(Workload.any_prompt(parity.CONTEXT))
        with parity.start(builder, parity.STREAMED) as engine:
            parity.run(engine, Recorder(PROMPTS[2], 20))
            return sum(p.num_bytes for p in plan.parts if p.name == "weights"), engine.bytes_read()

    assert bytes_of(workers=pair, parallel="tensor") == pytest.approx(bytes_of(), rel=0.05)


def test_a_pipeline_has_a_pass_in_each_stage_and_survives_a_cancelled_one(
    pair, llama, llama_references
):
    builder = parity.prepare(llama, workers=pair, parallel="pipeline")
    with parity.start(builder, parity.RESIDENT, rows=4) as engine:
        *kept, cancelled = recorders = [Recorder(PROMPTS[index]) for index in (0, 1, 2, 2)]
        for recorder in recorders:
            engine.add(recorder)
        for _ in range(3):
            engine.step()
            assert (
                len(engine.in_flight) == 1
            )  # the other rank works on it while this one ends the last
        assert cancelled.num_in_flight
        cancelled.is_finished = True
        parity.run(engine)
    for recorder, reference in zip(kept, llama_references, strict=True):
        parity.assert_matches(recorder, reference)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"ranks": 3, "parallel": "tensor"}, "4 heads do not divide by 3"),
        ({"ranks": 5}, "at most 4 stages"),
    ],
)
def test_a_split_that_cannot_be_made_is_named(llama, options, reason):
    with pytest.raises(InputError, match=reason):
        parity.prepare(llama, **options)


def test_on_the_gpu_double(llama, llama_references):
    with (
        worker_groups.started(2) as workers,
        mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10]),
    ):
        workers.connection = connect(workers, "cpu", (), Reporter())
        with workers.phase("starting"):
            workers.ask(worker_groups.use_a_gpu_double)
        workers.rank.links._device = (gpu := GpuDouble()).torch_device
        for parallel in ("tensor", "pipeline"):
            builder = parity.prepare(llama, gpu=gpu, workers=workers, parallel=parallel)
            with gpu:
                parity.assert_parity(builder, llama_references[:1], [_ON_GPUS])


@pytest.mark.gpu
def test_on_real_cards(models, caplog):
    """Two ranks on one card fail NCCL's check, and so go down the whole ladder."""
    with worker_groups.started(2) as workers:
        workers.connection = connect(
            workers, "cuda", [0, 1 % (count := torch.cuda.device_count())], Reporter()
        )
        assert count > 1 or (
            workers.connection.transport == "Gloo" and "NCCL failed its check" in caplog.text
        )
        print(workers.connection, caplog.text)
        for folder, references in models:
            for parallel in ("tensor", "pipeline"):
                builder = parity.prepare(
                    folder, gpu=cuda.Cuda(), workers=workers, parallel=parallel
                )
                parity.assert_parity(builder, references[:1], [_ON_GPUS])
                parity.assert_batches(
                    builder, references, replace(_ON_GPUS, chunk_tokens=24, chunks_per_pass=1)
                )
