"""LoRA on packed weights, against PEFT on a model that holds their values as the gguf library
decodes them.
"""

import shutil
from math import prod
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from outsize.checkpoint.quant_layout import PackedTensor
from outsize.checkpoint.source import CheckpointSource
from outsize.planner.plan import Tier, total
from outsize.planner.training.plan import StateKind
from outsize.train.offload.regions import MemoryRegion
from tests.support import ggufs, training
from tests.train.test_gpu import PLACEMENTS, gpu  # noqa: F401

STEPS = 3
# AdamW magnifies the rounding of a gradient that is nearly zero, and few steps do not average that
# out
DRIFT = 1e-2


def pack(model_type, root, **changes):
    """Saves a model twice, and returns an index with packed matrices for one copy, and the other
    with their values.

    Keys stay plain, and so does half of an expert's fused matrix. Queries are interleaved, and the
    head has two parts.
    """
    training.save_tiny(model_type, root / "model", num_hidden_layers=1, **changes)
    tensors, index = load_file(root / "model/model.safetensors"), {}
    for name, weight in tensors.items():
        if weight.ndim == 2 and "k_proj" not in name and ".w3." not in name:
            kind = gguf.GGMLQuantizationType["Q8_0" if "o_proj" in name else "Q4_0"]
            data, head_rows = gguf.quantize(weight.numpy(), kind), 16 * ("q_proj" in name)
            tensors[name] = torch.from_numpy(gguf.dequantize(data, kind))
            if head_rows:
                data = data.reshape(-1, 2, head_rows // 2, data.shape[1]).swapaxes(1, 2)
            parts = [data[0::2], data[1::2]] if "lm_head" in name else [data]
            (root / name).write_bytes(b"odd" + np.concatenate(parts).tobytes())
            places = [
                (str(root / name), 3 + number * part.size) for number, part in enumerate(parts)
            ]
            index[name] = BlockLayout(
                FORMATS[kind.name], tuple(weight.shape), *places, head_rows=head_rows
            ).tensor()
    shutil.copytree(root / "model", root / "decoded")
    save_file(tensors, root / "decoded/model.safetensors", {"format": "pt"})
    return index, training.load(model_type, root / "decoded")


@pytest.fixture(scope="module", params=["llama", "mixtral"])
def packed(request, tmp_path_factory):
    """A folder whose index has packed matrices, and what PEFT makes of them.

    Llama's MLP takes several slabs.
    """
    root, real = tmp_path_factory.mktemp("packed"), CheckpointSource.index
    index, decoded = pack(
        request.param, root, **({"intermediate_size": 1056} if request.param == "llama" else {})
    )
    with mock.patch.object(CheckpointSource, "index", lambda folder: real(folder) | index):
        with training.start(setup := training.prepare(root / "model", lora=4)) as run:
            run.export(root)
        yield setup, training.peft_reference(decoded, root, STEPS)


def test_every_placement_matches_peft(packed, tmp_path):
    setup, expected = packed
    for placement in (training.RESIDENT, training.ON_DISK, training.MIXED):
        with training.start(setup, placement) as run:
            training.assert_matches(
                training.train(run, setup, STEPS, tmp_path), expected, drift=DRIFT
            )


def test_every_placement_beside_a_gpu_matches_peft(packed, gpu, tmp_path):  # noqa: F811
    setup = training.prepare(packed[0].bundle.source.path, gpu, lora=4)
    for placement in PLACEMENTS:
        with training.start(setup, placement) as run:
            training.assert_matches(
                training.train(run, setup, STEPS, tmp_path), packed[1], drift=DRIFT
            )
            assert gpu.peak_bytes() <= run.plan.planned_peak.vram[0]


def test_weights_are_held_packed_and_expanded_a_little_at_a_time(packed):
    setup, decoded, real = packed[0], [], PackedTensor.expand

    def expand(self, part):
        decoded.append(prod(map(len, part.box)))
        return real(self, part)

    with mock.patch.object(PackedTensor, "expand", expand), training.start(setup) as run:
        assert not decoded
        run.evaluate(next(training.batches(1)))
        tiers = [
            home
            for (_, kind), home in run.strategy._state.regions.items()
            if kind is StateKind.FROZEN
        ]
    assert all(isinstance(home, MemoryRegion) for home in tiers) and 0 < max(decoded) <= 4096
    held_bytes, stored_bytes = (
        sum(len(home.data) for home in tiers),
        setup.traced_model.weights_bytes,
    )
    assert held_bytes == total(
        [part for part in run.plan.parts if part.name == StateKind.FROZEN], Tier.RAM
    )
    assert held_bytes == pytest.approx(stored_bytes, abs=4096 * len(tiers))
    assert run.plan.weights_bytes == pytest.approx(
        held_bytes + 4 * run.plan.trained_parameters, rel=0.01
    )


def test_all_weights_of_a_gguf_train_from_their_values_into_an_ordinary_checkpoint(tmp_path):
    model = ggufs.model_of("llama", num_hidden_layers=1, pad_token_id=None, vocab_size=258)
    ggufs.save(model, tmp_path / "model.gguf", "Q4_0", ggufs.BYTE_TOKENIZER)
    expected, setup = (
        training.reference(model, STEPS),
        training.prepare(tmp_path / "model.gguf"),
    )
    (out := tmp_path / "out").mkdir()
    with training.start(setup) as run:
        outcome = training.train(run, setup, STEPS, tmp_path)
        run.export(out)
    training.assert_matches(
        outcome._replace(weights=training.load("llama", out).state_dict()), expected, drift=DRIFT
    )
    assert (out / "tokenizer.json").exists()
