"""Every build that this processor can run, and the PyTorch fallback, against float64."""

import itertools
import os

import pytest
import torch

from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.kernels.library import RotationArgs, usable_builds
from outsize.backend.kernels.portable import PortableKernels
from outsize.checkpoint.stored_tensor import Extent

BUILDS = usable_builds()
DTYPES = torch.float32, torch.bfloat16, torch.float16
ROUNDING = {torch.float32: 2e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}


@pytest.fixture(scope="module", params=BUILDS)
def native(request):
    return CompiledKernels(BUILDS[request.param], threads=3)


@pytest.fixture(scope="module", params=[*BUILDS, "portable"])
def kernels(request):
    return (
        CompiledKernels(BUILDS[request.param], threads=3)
        if request.param in BUILDS
        else PortableKernels()
    )


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_rounds_to(got, exact, steps=1):
    assert (got.double() - exact).abs().max() <= steps * ROUNDING[got.dtype] * exact.abs().max()


def test_the_native_kernels_were_built():
    assert BUILDS


@pytest.mark.parametrize(
    ("weight_dtype", "dtype"),
    [*zip(DTYPES, DTYPES, strict=True), *itertools.permutations(DTYPES, 2)],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul(kernels, weight_dtype, dtype, transposed):
    sizes = [
        (1, 1, 1),
        (1, 515, 131),
        (3, 64, 7),
        (8, 1030, 66),
        (9, 33, 200),
        (47, 1026, 101),
        (530, 70, 50),
    ]
    for (num_tokens, inputs, outputs), add in zip(sizes, itertools.cycle([False, True])):
        x, bias = (
            torch.randn(num_tokens, inputs + 2).to(dtype)[:, :inputs],
            torch.randn(outputs).to(dtype),
        )
        weight = torch.randn((inputs, outputs) if transposed else (outputs, inputs)).to(
            weight_dtype
        )
        weight = weight.T if transposed else weight
        around = torch.randn(num_tokens, outputs + 40).to(dtype)
        before, out = around.clone(), around[:, 20:-20]
        kernels.matmul(x, kernels.prepare(weight), out, bias, add)
        assert_rounds_to(
            out, x.double() @ weight.double().T + bias + add * before[:, 20:-20].double(), steps=2
        )
        assert around[:, :20].equal(before[:, :20]) and around[:, -20:].equal(before[:, -20:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_matmul_adds_a_weights_gradient_in_float32(kernels, dtype):
    for num_tokens, inputs, outputs in [
        (1, 1, 1),
        (2, 5, 3),
        (37, 33, 200),
        (64, 100, 7),
        (1100, 98, 530),
    ]:
        x, slopes = (
            torch.randn(num_tokens, inputs).to(dtype),
            torch.randn(num_tokens, outputs).to(dtype),
        )
        before = torch.randn(outputs, inputs)
        kernels.matmul(slopes.T, kernels.prepare(x.T), out := before.clone(), None, True)
        assert_rounds_to(
            out, before + slopes.double().T @ x.double(), steps=1 if outputs > 1 else 400
        )


@pytest.mark.parametrize("num_tokens", [2, 70])
def test_matmul_on_the_widest_rows(kernels, num_tokens):
    x, weight = torch.randn(num_tokens, 53248).bfloat16(), torch.randn(30, 53248).bfloat16()
    out = torch.empty(num_tokens, 30)
    kernels.matmul(x, kernels.prepare(weight), out, None, False)
    assert (out - x.double() @ weight.double().T).abs().max() < 0.01 * out.abs().max()


@pytest.mark.parametrize("num_tokens", [3, 40, 600])
def test_matmul_with_the_same_x_and_weights_of_any_type(kernels, num_tokens):
    x, out = torch.randn(num_tokens, 64).bfloat16(), torch.empty(num_tokens, 30)
    for index, dtype in enumerate(
        [torch.float64, torch.bfloat16, torch.bfloat16, torch.float16, torch.bfloat16]
    ):
        weight = torch.randn(30, 64).to(dtype)
        kernels.matmul(x, kernels.prepare(weight), out, None, False, same_x=index > 0)
        assert_rounds_to(out.bfloat16(), x.double() @ weight.double().T)


def test_matmul_reads_a_file_and_reports_its_end(native, tmp_path):
    x, weight, out = torch.randn(2, 300), torch.randn(700, 300).bfloat16(), torch.empty(2, 700)
    (tmp_path / "weights").write_bytes(b"odd" + weight.view(torch.uint8).numpy().tobytes())
    with (tmp_path / "weights").open("r+b") as file:
        prepared = native.prepare_in_file(
            file.fileno(), Extent.dense("", 3, torch.bfloat16, (700, 300))
        )
        native.matmul(x, prepared, out, None, False)
        assert_rounds_to(out, x.double() @ weight.double().T)
        os.ftruncate(file.fileno(), 300_000)
        with pytest.raises(OSError, match="ends early"):
            native.matmul(x, prepared, out, None, False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_dim", "value_dim", "window", "softcap", "alibi"),
    [
        (4, 4, 64, 64, None, None, False),
        (6, 2, 24, 40, 19, 2.0, False),
        (5, 1, 13, 7, 70, None, True),
        (2, 1, 576, 512, None, None, False),
    ],
)
def test_attention_on_shuffled_pages(
    kernels, dtype, heads, kv_heads, key_dim, value_dim, window, softcap, alibi
):
    spans = [range(130, 131), range(0, 150), range(61, 64), range(0, 1), range(90, 125)]
    pages = torch.randperm(5 * len(spans)).view(-1, 5).int()
    keys, values = (
        torch.randn(kv_heads, 32 * pages.numel(), dim).to(dtype) for dim in (key_dim, value_dim)
    )
    last = torch.tensor([position for span in spans for position in span]).int()
    first = (last - (window or 999) + 1).clamp(min=0)
    starts = torch.tensor([0, *itertools.accumulate(map(len, spans))]).int()
    queries, log_sums = (
        torch.randn(len(last), heads, key_dim).to(dtype).transpose(0, 1),
        torch.empty(len(last), heads),
    )
    score_params = ScoreParams(key_dim**-0.5, softcap, torch.rand(heads) if alibi else None)
    out = kernels.attend(
        queries,
        keys,
        values,
        AttentionMetadata(first, last, starts, pages, 5),
        score_params,
        log_sums,
    )

    for own_pages, rows in zip(
        pages, itertools.starmap(slice, itertools.pairwise(starts)), strict=True
    ):
        slots, numbers = (32 * own_pages[:, None] + torch.arange(32)).flatten(), torch.arange(160)
        k, v = (
            part[:, slots].double().repeat_interleave(heads // kv_heads, 0)
            for part in (keys, values)
        )
        scores, behind = (
            queries[:, rows].double() @ k.mT * score_params.scale,
            last[rows, None] - numbers,
        )
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores - score_params.slopes[:, None, None] * behind if alibi else scores
        scores = scores.masked_fill((behind < 0) | (numbers < first[rows, None]), -torch.inf)
        assert_rounds_to(out[rows], (scores.softmax(-1) @ v).transpose(0, 1))
        assert_rounds_to(log_sums[rows], scores.logsumexp(-1).T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fused_steps(native, dtype):
    x, other, weight = (
        torch.randn(shape).mul(3).to(dtype) for shape in ((900, 150), (900, 150), (150,))
    )
    exact = x.double()
    assert_rounds_to(
        native.rms_norm(x, weight, 1e-5), torch.rms_norm(exact, (150,), weight.double(), 1e-5)
    )
    assert_rounds_to(native.silu_gate(x.clone(), other), torch.nn.functional.silu(exact) * other)
    cos, sin = torch.randn(2, 1, 900, 50).to(dtype)
    heads, exact = (part.view(1, 900, 3, 50).transpose(1, 2) for part in (x, exact))
    turned = torch.cat([-exact[..., 25:], exact[..., :25]], -1)
    assert_rounds_to(
        native.rotate(heads, cos, sin, RotationArgs(25, 0, 0, 25, 50)), exact * cos + turned * sin
    )
