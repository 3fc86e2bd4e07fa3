"""Calls each Triton kernel once on made-up values, at the widths of a small real model.

The launcher compares every first call with PyTorch, so this is how `doctor` gets its verdicts.
"""

from collections.abc import Sequence

import torch

from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.gpu.experts import TritonExperts
from outsize.backend.kernels.gpu.kernels import TritonKernels
from outsize.backend.kernels.gpu.weights import GpuWeight
from outsize.backend.kernels.library import RotationArgs
from outsize.backend.kernels.native_experts import Activation, GateLayout, Nonlinearity, RouterArgs
from outsize.backend.kernels.recurrent import (
    NO_SLOT,
    LinearAttentionInputs,
    ScanInputs,
    Segment,
    StateSegments,
)
from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from outsize.checkpoint.random_weights import RandomFiles, random_file

COMMON_FORMATS = ("Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4")

_TOKEN_COUNTS = (1, 40)
_WIDTH = 1024
_NUM_HEADS = 8
_PAGE_SHIFT = 8
_NUM_EXPERTS = 128
_TOP_K = 8
_VOCABULARY_SIZE = 50_000


class KernelSamples:
    """Makes the calls, with activations of `dtype`."""

    def __init__(self, kernels: TritonKernels, device: torch.device, dtype: torch.dtype) -> None:
        self._kernels = kernels
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def run_all(self, formats: Sequence[str] = COMMON_FORMATS) -> None:
        """Call every kernel for one token and for several, and the products in these formats."""
        self._kernels.launcher.start(self._device)
        for name in formats:
            self.multiply(self.block_weight(name))
        for num_tokens in _TOKEN_COUNTS:
            self.mix_experts(num_tokens)
            self.attend(num_tokens, key_dim=128, value_dim=128)
        self.advance_states()
        self.do_small_operations()

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, self._dtype)

    def block_weight(self, format_name: str) -> GpuWeight:
        """Return a square weight in one of GGUF's formats."""
        location = (random_file(format_name), 0)
        (extent,) = BlockLayout(FORMATS[format_name], (_WIDTH, _WIDTH), location).tensor().extents
        data = torch.empty(extent.num_bytes, dtype=torch.uint8)
        with RandomFiles(self._dtype) as files:
            files.read(extent, data)
        weight: GpuWeight = self._kernels.prepare(extent.operand(data.to(self._device)))
        return weight

    def multiply(self, weight: GpuWeight) -> None:
        """Multiply by a weight in both ways, and expand some of it."""
        num_inputs = weight.format.num_inputs
        for num_tokens in _TOKEN_COUNTS:
            x = self._random(num_tokens, num_inputs)
            out = x.new_empty((num_tokens, weight.num_outputs))
            self._kernels.products.multiply(x, weight, out, None, add=False)
        self._kernels.products.expand(weight, x, ids=None)

    def mix_experts(self, num_tokens: int) -> None:
        """Run the one expert of a layer, and the same weights as a dense MLP."""
        gate, up, down = weights = [self.block_weight(name) for name in ("Q4_K", "Q4_K", "Q6_K")]
        activation = Activation(Nonlinearity.SWISH, GateLayout.GATE_THEN_UP)
        experts = TritonExperts(self._kernels.launcher, [gate, up], down, activation, None)
        x = self._random(num_tokens, _WIDTH)
        experts.is_right(x, _TOP_K, weights, is_grouped=num_tokens > 1)
        self._kernels.products.multiply_gated(x, gate, up)

    def attend(self, num_tokens: int, key_dim: int, value_dim: int) -> None:
        """Store the last tokens of a sequence, attend for them, and add up their weights."""
        num_keys = 1 << _PAGE_SHIFT
        positions = torch.arange(num_keys - num_tokens, num_keys, dtype=torch.int32)
        metadata = AttentionMetadata(
            first_keys=torch.zeros_like(positions),
            last_keys=positions,
            span_starts=torch.tensor([0, num_tokens], dtype=torch.int32),
            pages=torch.zeros((1, 1), dtype=torch.int32),
            page_shift=_PAGE_SHIFT,
        )
        queries = self._random(_NUM_HEADS, num_tokens, key_dim)
        keys, values = (self._random(2, num_keys, dim) for dim in (key_dim, value_dim))
        new_keys, new_values = (self._random(2, num_tokens, dim) for dim in (key_dim, value_dim))
        slots = positions.to(self._device, torch.int64)
        self._kernels.pointwise.store_kv(new_keys, new_values, keys, values, slots)

        score_params = ScoreParams(key_dim**-0.5)
        log_sums = queries.new_zeros((num_tokens, _NUM_HEADS), dtype=torch.float32)
        self._kernels.attend(queries, keys, values, metadata, score_params, log_sums)
        totals = log_sums.new_zeros(keys.shape[:2])
        self._kernels.attention.add_key_weights(
            queries, keys, metadata, score_params, log_sums, totals, metadata.pages
        )

    def advance_states(self) -> None:
        """Take three tokens through a convolution, the delta rule and Mamba's scans."""
        recurrent = self._kernels.recurrent
        segments = StateSegments([Segment(0, 3, NO_SLOT, 0)])
        x, weight = self._random(3, _WIDTH), self._random(_WIDTH, 4)
        recurrent.causal_conv(x, weight, None, self._random(1, 3, _WIDTH), segments, silu=True)

        queries, keys, values = self._random(3, 3, _NUM_HEADS, 128)
        log_decay = -self._random(3, _NUM_HEADS, 1).float().abs()
        beta = self._random(3, _NUM_HEADS).sigmoid()
        states = log_decay.new_zeros((1, _NUM_HEADS, 128, 128))
        for is_delta in (True, False):
            inputs = LinearAttentionInputs(
                queries, keys, values, log_decay, beta, is_delta, is_delta
            )
            recurrent.linear_attention(inputs, states, segments)

        b, c = self._random(2, 3, 16).float()
        rates = -self._random(16, _WIDTH).float().abs()
        scan = ScanInputs(x.float(), x.float().sigmoid(), rates, b, c)
        recurrent.selective_scan(scan, rates.new_zeros((1, 16, _WIDTH)), segments)

    def do_small_operations(self) -> None:
        """Call the norm, RoPE, gate, router, latent matmul and sampler."""
        pointwise = self._kernels.pointwise
        x, gate = self._random(2, 3, _WIDTH)
        pointwise.rms_norm(x, gate[0], 1e-6)
        pointwise.rms_norm(x, gate[0], 1e-6, gate=gate)
        pointwise.silu_gate(gate, x)
        heads = self._random(1, _NUM_HEADS, 3, 128)
        cos, sin = self._random(2, 1, 3, 64)
        pointwise.rotate_both(heads, heads[:, :2], cos, sin, RotationArgs(32, 0, 0, 32, 64))
        logits = self._random(3, _NUM_EXPERTS)
        softmax = RouterArgs(None, _NUM_EXPERTS, _TOP_K, 0, 1, 1, 1, 1.0)
        pointwise.route(logits, softmax, None, self._dtype)
        grouped = RouterArgs(None, _NUM_EXPERTS, _TOP_K, 1, 8, 4, 1, 2.5)
        pointwise.route(logits, grouped, logits[1].float(), torch.float32)
        latents = self._random(3, _NUM_HEADS, 512)
        self._kernels.matmul_heads(
            heads[0].transpose(0, 1), self._random(_NUM_HEADS, 128, 512).mT, latents
        )
        pointwise.best_tokens(self._random(1, _VOCABULARY_SIZE))
