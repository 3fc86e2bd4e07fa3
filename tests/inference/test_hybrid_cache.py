"""Recurrent states and indexes are shared, rolled back and stored without changing a logit."""

import os
import stat
from dataclasses import replace
from unittest import mock

import pytest
import torch

from outsize.errors import InputError
from outsize.inference.startup.workload import Workload
from outsize.planner.plan import Tier
from tests.support import parity, tiny
from tests.support.parity import Placement, Recorder

CONTEXT = 128
TOKENS = torch.randint(3, 140, (400,), generator=torch.Generator().manual_seed(0)).tolist()
SPILLED = Placement(chunk_tokens=24, kv_tiers=(Tier.DISK, Tier.RAM))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Return a function that saves a tiny model once, and gives its folder and the model."""
    saved = {}

    def save(model_type):
        if model_type not in saved:
            folder = tmp_path_factory.mktemp(model_type)
            saved[model_type] = folder, tiny.save_tiny(model_type, folder)
        return saved[model_type]

    return save


def answer(engine, model, prompt):
    """Run a prompt, compare its logits with transformers', and return its request."""
    request = parity.run(engine, Recorder(prompt, first_logit=-1))
    with torch.no_grad():
        expected = model(torch.tensor([request.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
    parity.assert_close(request.logits, expected)
    return request


def test_a_chat_goes_on_from_its_last_answer_or_from_the_end_of_its_last_prompt(checkpoint):
    folder, model = checkpoint("qwen3_5_text")
    with parity.start(parity.prepare(folder, context=CONTEXT), SPILLED) as engine:
        first = answer(engine, model, TOKENS[:50])
        continued = answer(engine, model, first.token_ids + TOKENS[100:120])
        assert continued.reused_tokens == len(first.token_ids) - 1
        # A template that drops the last answer's reasoning changes the prompt before that answer.
        rewritten = answer(engine, model, continued.token_ids[:73] + TOKENS[200:210])
        assert rewritten.reused_tokens == 64
        assert answer(engine, model, TOKENS[300:340]).reused_tokens == 0


def test_rows_that_share_a_prefix_compute_it_twice_at_most(checkpoint):
    folder, model = checkpoint("qwen3_5_text")
    prompts = [TOKENS[:70] + TOKENS[start : start + 5] for start in range(100, 160, 10)]
    builder = parity.prepare(folder, context=CONTEXT)
    with parity.start(builder, parity.LAYER_MAJOR, rows=6, batch=2) as engine:
        requests = parity.run(engine, *(Recorder(prompt, first_logit=-1) for prompt in prompts))
    assert [request.reused_tokens for request in requests] == [0, 0, 64, 64, 64, 64]
    for prompt, request in zip(prompts, requests, strict=True):
        parity.assert_matches(request, parity.reference(model, prompt))


@pytest.mark.parametrize("model_type", ["qwen3_next", "glm_moe_dsa"])
def test_planning_traces_no_more_for_a_longer_context(model_type, tmp_path):
    tiny.tiny_model(model_type, max_position_embeddings=1 << 20).config.save_pretrained(tmp_path)
    builder = parity.prepare(tmp_path, random_weights=True, context=None)
    counts = []
    for context_tokens in (4096, 1 << 20):
        with mock.patch("outsize.model.tracing.memory_tracker.tensors_in", return_value=[]) as spy:
            plan = builder.plan(Workload.any_prompt(context_tokens))
        counts.append(spy.call_count)
        assert plan.kv_bytes_per_token > 0
    assert 0 < counts[1] <= 1.2 * counts[0]


def test_a_latent_layer_caches_one_vector_for_each_token(checkpoint):
    folder, model = checkpoint("deepseek_v3")
    plan = parity.prepare(folder).plan(Workload.any_prompt(parity.CONTEXT))
    num_values = model.config.kv_lora_rank + model.config.qk_rope_head_dim
    assert plan.kv_bytes_per_token == tiny.LAYERS * num_values * 4
    with pytest.raises(InputError, match="compressed already"):
        parity.prepare(folder, kv_dtype="int8")


class TestPromptCache:
    @staticmethod
    def restart(folder, scratch, placement=parity.RESIDENT, **options):
        options = {"prompt_cache": "10MiB", "context": CONTEXT, "scratch": scratch} | options
        return parity.start(parity.prepare(folder, **options), placement)

    @staticmethod
    def entries(scratch):
        """Return the files, from the first page of a prompt to its last."""
        paths = (scratch / "prompt-cache").iterdir()
        return sorted(paths, key=lambda path: -path.stat().st_mtime_ns)

    @pytest.mark.parametrize(
        "model_type",
        [
            *("llama", "qwen3_5_text", "glm_moe_dsa"),
            pytest.param("deepseek_v4", marks=pytest.mark.slow),
        ],
    )
    def test_a_prompt_is_restored_in_any_tier(self, model_type, checkpoint, tmp_path):
        folder, model = checkpoint(model_type)
        builder = parity.prepare(folder, prompt_cache="10MiB", context=CONTEXT, scratch=tmp_path)
        reused = []
        for placement in (SPILLED, parity.RESIDENT, replace(SPILLED, kv_tiers=(Tier.DISK,))):
            with parity.start(builder, placement) as engine:
                reused.append(answer(engine, model, TOKENS[:110]).reused_tokens)
        assert reused == [0, 96, 96]
        paths = [tmp_path / "prompt-cache", *self.entries(tmp_path)]
        assert not any(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in paths)

    def test_a_restored_hybrid_rounds_as_it_did_the_first_time(self, checkpoint, tmp_path):
        folder, _ = checkpoint("qwen3_5_moe_text")
        requests = []
        for _ in range(2):
            with self.restart(folder, tmp_path, dtype="bfloat16") as engine:
                requests.append(parity.run(engine, parity.Recorder(TOKENS[:104], first_logit=-1)))
        first, second = requests
        assert (first.reused_tokens, second.reused_tokens) == (0, 96)
        assert torch.equal(first.logits, second.logits)

    def test_a_window_that_drops_its_pages_is_restored(self, checkpoint, tmp_path, monkeypatch):
        monkeypatch.setattr("outsize.planner.kv.WINDOW_PASS_TOKENS", 32)
        folder, model = checkpoint("gemma2")
        builder = parity.prepare(
            folder, prompt_cache="10MiB", context=None, scratch=tmp_path, draft="none"
        )
        plan = builder.plan(Workload.any_prompt(400))
        assert any(pool.drops for pool in plan.layout.kv.pools.values())
        for expected in (0, 96):
            engine = builder.start(plan)
            assert answer(engine, model, TOKENS[:110]).reused_tokens == expected
            engine.close()

    @pytest.mark.parametrize("damage", ["flipped", "cut", "swapped"])
    def test_a_damaged_entry_is_computed_again(self, damage, checkpoint, tmp_path):
        folder, model = checkpoint("llama")
        builder = parity.prepare(folder, prompt_cache="10MiB", context=CONTEXT, scratch=tmp_path)
        with parity.start(builder, parity.RESIDENT) as engine:
            answer(engine, model, TOKENS[:110])
        first, second, _ = self.entries(tmp_path)
        whole = second.read_bytes()
        damaged = {"flipped": b"\x55" + whole[1:], "cut": whole[:99], "swapped": first.read_bytes()}
        second.write_bytes(damaged[damage])
        with parity.start(builder, parity.RESIDENT) as engine:
            assert answer(engine, model, TOKENS[:110]).reused_tokens == 32
        assert second.read_bytes() == whole

    def test_the_oldest_prompt_is_evicted_from_its_end(self, checkpoint, tmp_path):
        folder, model = checkpoint("llama")
        entry_bytes = 36 * 1024  # 32 KiB of keys and values, and a checksum
        with self.restart(folder, tmp_path, prompt_cache=4 * entry_bytes) as engine:
            answer(engine, model, TOKENS[:110])
            answer(engine, model, TOKENS[200:270])
            assert len(self.entries(tmp_path)) == 4
            assert answer(engine, model, TOKENS[:110]).reused_tokens == 64

    def test_other_weights_or_options_find_nothing(self, tmp_path):
        folder = tmp_path / "model"
        model = tiny.save_tiny("llama", folder)
        with self.restart(folder, tmp_path) as engine:
            answer(engine, model, TOKENS[:40])
        with self.restart(folder, tmp_path, kv_dtype="int8") as engine:
            assert parity.run(engine, Recorder(TOKENS[:40], first_logit=-1)).reused_tokens == 0
        model.model.layers[0].self_attn.k_proj.weight.data[0] += 1
        model.save_pretrained(folder)
        os.utime(folder / "model.safetensors", (1, 1))
        with self.restart(folder, tmp_path) as engine:
            assert answer(engine, model, TOKENS[:40]).reused_tokens == 0

    def test_a_job_that_cannot_use_it_is_refused(self, checkpoint):
        folder, _ = checkpoint("llama")
        with pytest.raises(InputError, match="--prompt-cache cannot be used, since --kv-keep"):
            parity.prepare(folder, prompt_cache="1MiB", kv_keep=8, draft="none")
