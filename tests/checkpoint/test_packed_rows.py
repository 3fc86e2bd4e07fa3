"""Scattered rows of a quantized matrix have their own values, however they are batched."""

from unittest import mock

import pytest
import torch

from outsize.checkpoint import packed_rows
from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from outsize.checkpoint.source import CheckpointSource
from outsize.checkpoint.stored_tensor import files_of
from outsize.checkpoint.weight_files import WeightFiles
from tests.support import quantized
from tests.support.blocks import random_blocks

ROWS = [17, 0, 29, 17, 3, 4, 11, 28]


def look_up_both_ways(stored, rows):
    """Return the rows as they are taken from memory, and as they are loaded from disk."""
    (extent,) = stored.extents
    data = torch.empty(extent.num_bytes, dtype=torch.uint8)
    with WeightFiles(files_of([stored])) as files:
        files.read(extent, data)
        loaded = packed_rows.load_rows(files, extent, rows)
    return packed_rows.take_rows(extent.operand(data), rows), loaded


def assert_rows_match(stored, values):
    part = stored.narrow(0, 5, 30).narrow(1, 37, 100)
    for found in look_up_both_ways(part, ROWS):
        assert torch.equal(found, values[5:35, 37:137][ROWS])


def block_layout(folder, **options):
    data, _ = random_blocks("Q4_K", 48, 512)
    path = folder / "blocks"
    path.write_bytes(data.numpy().tobytes())
    return BlockLayout(FORMATS["Q4_K"], (48, 512), (str(path), 0), **options)


@pytest.fixture(autouse=True)
def _three_rows_a_batch(monkeypatch):
    monkeypatch.setattr(packed_rows, "_BATCH_VALUES", 300)


@pytest.mark.parametrize("head_rows", [0, 6])
def test_block_formats(head_rows, tmp_path):
    stored = block_layout(tmp_path, head_rows=head_rows).tensor()
    assert_rows_match(stored, quantized.load(stored))


@pytest.mark.parametrize("format", quantized.FORMATS)
def test_quantized_safetensors(format, tmp_path):
    settings, make = quantized.FORMATS[format]
    values, tensors = make(96, 160)
    quantized.write(tmp_path, settings, quantized.named("m", tensors))
    assert_rows_match(CheckpointSource("model", tmp_path).index()["m.weight"], values)


def test_distinct_rows_are_decoded_a_batch_at_a_time(tmp_path):
    layout = block_layout(tmp_path)
    with mock.patch.object(layout, "decode", wraps=layout.decode) as decode:
        look_up_both_ways(layout.tensor().narrow(1, 0, 100), ROWS)
    boxes = [call.args[1] for call in decode.call_args_list]
    assert [len(box.rows) for box in boxes] == [3, 3, 1] * 2
