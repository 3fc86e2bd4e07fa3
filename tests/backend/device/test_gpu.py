"""The GPU path: on the test double everywhere, and on a real card where there is one."""

import contextlib
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import transformers

import outsize
from outsize.backend.device import cuda, factory
from outsize.errors import BudgetError, InputError
from outsize.inference.request_factory import make_request
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup.workload import Workload
from outsize.planner.plan import Tier
from outsize.utils.units import GiB, MiB
from tests.support import parity, tiny
from tests.support.gpu_double import GpuDouble
from tests.support.marks import slow
from tests.support.parity import Placement, Recorder

PLACEMENTS = (
    Placement((Tier.VRAM,)),
    Placement((Tier.RAM,)),
    Placement((Tier.DISK,), chunk_tokens=9),
    Placement(
        (Tier.DISK, Tier.RAM, Tier.VRAM, Tier.DISK), chunk_tokens=9, chunks_per_pass=3, io="cached"
    ),
    Placement((Tier.RAM,), 9, 2, kv_tiers=(Tier.RAM, Tier.DISK, Tier.VRAM)),
    Placement((Tier.RAM, Tier.VRAM, Tier.RAM, Tier.DISK), 9, 2, cpu_tokens=12),
)
ATTENDS_ON_CPU = Placement((Tier.VRAM,), 24, kv_tiers=(Tier.RAM, Tier.DISK), attends_on_cpu=True)

pytestmark = pytest.mark.filterwarnings("error:Triton cannot be used")


@pytest.fixture(params=["double", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """A context manager that gives the accelerator."""
    with mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10]):
        yield GpuDouble() if request.param == "double" else contextlib.nullcontext(cuda.Cuda())


@pytest.mark.parametrize(
    "model_type",
    ["llama", "gpt2", "mpt", "gpt_oss", "bloom", *slow("gemma2", "phi3", "qwen3_next")],
)
def test_every_placement_matches_transformers(gpu, model_type, tmp_path):
    model = tiny.save_tiny(model_type, tmp_path)
    references = [parity.reference(model, prompt) for prompt in parity.PROMPTS]
    builder = parity.prepare(tmp_path, gpu=getattr(gpu, "enter_result", gpu))
    with gpu:
        parity.assert_parity(builder, references, PLACEMENTS[1:])
        parity.assert_batches(builder, references, ATTENDS_ON_CPU)


@pytest.mark.parametrize("lossy", [{"kv_dtype": "int8"}, {"kv_keep": 12}])
def test_lossy_options_give_what_they_do_on_the_cpu(gpu, llama, lossy):
    with parity.start(parity.prepare(llama, **lossy), parity.RESIDENT) as engine:
        expected = parity.run(engine, Recorder(parity.PROMPTS[0]))
    builder = parity.prepare(llama, gpu=getattr(gpu, "enter_result", gpu), **lossy)
    with (
        gpu,
        parity.start(builder, Placement(kv_tiers=(Tier.VRAM, Tier.RAM, Tier.DISK))) as engine,
    ):
        parity.assert_close(
            parity.run(engine, Recorder(parity.PROMPTS[0])).logits, expected.logits, 0.05
        )


def test_the_least_vram_holds_and_gives_the_same_answer(gpu, llama, llama_references):
    accelerator = getattr(gpu, "enter_result", gpu)
    least = parity.prepare(llama, gpu=accelerator).plan(Workload.any_prompt(parity.CONTEXT)).minimum
    builder = parity.prepare(llama, gpu=accelerator, vram=least.vram[0])
    plan = builder.plan(Workload.any_prompt(parity.CONTEXT))
    with gpu, contextlib.closing(builder.start(plan)) as engine:
        parity.assert_matches(parity.run(engine, Recorder(parity.PROMPTS[0])), llama_references[0])
        assert accelerator.peak_bytes() <= plan.planned_peak.vram[0] <= least.vram[0]


def test_a_small_copy_of_gpt_oss_stays_packed_in_vram_and_ram(gpu, tmp_path):
    """As gpt-oss-120b on a card of 24 GiB: the shared weights and some experts fit it, and RAM has
    the rest.
    """
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
    config = transformers.GptOssConfig(**tiny.tiny_fields(transformers.GptOssConfig) | sizes)
    config.save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    prepare = partial(parity.prepare, tmp_path, slab_bytes=MiB, random_weights=True)
    with parity.start(prepare(), parity.RESIDENT) as engine:
        expected = parity.run(engine, Recorder(parity.PROMPTS[2], 3))
    accelerator, workload = getattr(gpu, "enter_result", gpu), Workload(parity.CONTEXT, 11, 11, 3)
    builder = prepare(gpu=accelerator)
    least = builder.plan(workload)
    vram_bytes = least.minimum.vram[0] + 10 * MiB
    builder = builder.with_options(replace(builder.setup.options, vram=vram_bytes))
    plan = builder.plan(workload)
    assert (
        set(plan.layout.tiers) == {Tier.VRAM, Tier.RAM}
        and plan.weights_bytes < 0.6 * plan.parameters
    )
    with gpu, contextlib.closing(builder.start(plan)) as engine:
        parity.assert_close(
            parity.run(engine, Recorder(parity.PROMPTS[2], 3)).logits, expected.logits
        )
        assert (
            accelerator.peak_bytes() <= plan.planned_peak.vram[0] and not engine.runner.bytes_read()
        )


def test_greedy_answers_share_one_copy_of_their_tokens(gpu, llama, llama_references):
    builder = parity.prepare(llama, gpu=getattr(gpu, "enter_result", gpu))
    greedy = SamplingParams(max_new_tokens=parity.NEW_TOKENS, ignore_eos=True)
    samplings = greedy, replace(greedy, temperature=1.0, top_k=1), greedy
    answers = [
        make_request(builder.setup, p, sampling)
        for p, sampling in zip(parity.PROMPTS, samplings, strict=True)
    ]
    with gpu, parity.start(builder, Placement((Tier.VRAM,)), rows=3) as engine:
        parity.run(engine, *answers)
    assert [answer.token_ids[answer.prompt_tokens :] for answer in answers] == [
        ids for ids, _ in llama_references
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near_float32(llama, llama_references, dtype):
    builder = parity.prepare(llama, gpu=cuda.Cuda(), dtype=dtype)
    with parity.start(builder, PLACEMENTS[-1]) as engine:
        prompt = parity.PROMPTS[0]
        parity.assert_close(
            parity.run(engine, Recorder(prompt, 1)).logits,
            llama_references[0][1][: len(prompt)],
            0.25,
        )


def test_bfloat16_weights_do_not_overflow_on_a_card_without_it(gpu, tmp_path, caplog):
    model = tiny.tiny_model("llama").to(torch.bfloat16)
    model.model.layers[
        0
    ].mlp.down_proj.weight.data *= 1e6  # past float16's range, in the weights and the activations
    model.save_pretrained(tmp_path)
    accelerator = getattr(gpu, "enter_result", gpu)
    accelerator.supports_bfloat16 = False
    expected = parity.reference(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32"),
        parity.PROMPTS[2],
    )
    builder = parity.prepare(tmp_path, gpu=accelerator, dtype="auto")
    with gpu, parity.start(builder, PLACEMENTS[1]) as engine:
        parity.assert_matches(parity.run(engine, Recorder(parity.PROMPTS[2])), expected)
    assert "has no bfloat16" in caplog.text


@pytest.mark.gpu
def test_auto_picks_the_gpu(llama):
    with outsize.load(llama) as model:
        result = model.generate("Hello", max_new_tokens=4)
    assert 0 < result.measured_peak.vram[0] <= result.planned_peak.vram[0]


@mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10])
class TestTheDoubleNotices:
    def run(self, llama, references, gpu):
        builder = parity.prepare(llama, gpu=gpu)
        with gpu:
            parity.assert_parity(builder, references, PLACEMENTS[1:2])

    def test_a_slot_refilled_while_in_use(self, _, llama, llama_references):
        gpu = GpuDouble()
        gpu.fence = lambda: None
        with pytest.raises(AssertionError, match="in use"):
            self.run(llama, llama_references, gpu)

    def test_a_copy_that_nobody_waits_for(self, _, llama, llama_references):
        gpu = GpuDouble()
        copy = gpu.copy
        gpu.copy = lambda *args, **kwargs: copy(*args, **kwargs) and mock.Mock()
        with pytest.raises(AssertionError, match="differ"):
            self.run(llama, llama_references, gpu)

    def test_a_tensor_left_on_the_cpu(self, _):
        with GpuDouble() as gpu, pytest.raises(AssertionError, match="both devices"):
            torch.ones(2, device=gpu.torch_device) + torch.ones(2)


class TestChoice:
    @pytest.fixture(autouse=True)
    def _a_card(self, monkeypatch):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(factory.nvml, "gpu_names", lambda: ["Tesla T4"])
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        self.reporter = mock.Mock()

    def test_a_cpu_build_warns_of_the_idle_card(self, monkeypatch):
        monkeypatch.setattr(torch.version, "cuda", None)
        assert factory.choose_accelerator("auto", 64 * GiB, self.reporter) is None
        assert (
            "not the Tesla T4" in (warning := self.reporter.warn.call_args[0][0])
            and "without CUDA" in warning
        )
        with pytest.raises(InputError, match="without CUDA"):
            factory.choose_accelerator("cuda", 64 * GiB, self.reporter)

    def test_too_little_ram_for_cuda_falls_back(self, monkeypatch):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        assert factory.choose_accelerator("auto", GiB, self.reporter) is None
        assert "CUDA's runtime" in self.reporter.warn.call_args[0][0]
        with pytest.raises(BudgetError, match="--ram"):
            factory.choose_accelerator("cuda", GiB, self.reporter)
