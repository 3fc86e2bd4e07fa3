"""GGUF's block formats decode as the gguf library has them, whole or in any part."""

import gguf
import pytest
import torch

from outsize.backend.device.host import allocate_host
from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from outsize.checkpoint.slabs import matrices
from outsize.checkpoint.stored_tensor import Extent
from outsize.checkpoint.weight_files import WeightFiles
from tests.support.blocks import QUANTIZED, random_blocks
from tests.support.quantized import load

ODD_OFFSET = 3


def write_blocks(folder, data, offset=0):
    path = folder / "blocks"
    path.write_bytes(bytes(offset) + data.numpy().tobytes())
    return str(path)


def alternate_halves(values):
    """Return the rows of the top half and of the bottom half in turn."""
    return torch.stack(values.chunk(2), 1).flatten(0, 1)


@pytest.mark.parametrize("name", QUANTIZED)
def test_values_are_those_of_the_gguf_library(name, tmp_path):
    data, expected = random_blocks(name, 6, 768)
    path = write_blocks(tmp_path, data, ODD_OFFSET)
    stored = BlockLayout(FORMATS[name], (6, 768), (path, ODD_OFFSET)).tensor()
    assert torch.equal(load(stored), expected)
    part = stored.transpose(0, 1).narrow(0, 250, 300).narrow(1, 1, 3)
    assert torch.equal(load(part), expected.T[250:550, 1:4])


def test_every_type_that_the_gguf_library_decodes_is_listed_with_its_number_and_size():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if hasattr(gguf.quants, kind.name):
            listed = FORMATS[kind.name]
            assert (listed.type_id, listed.num_values, listed.num_bytes) == (kind, *sizes)


def test_each_expert_is_multiplied_by_its_scale(tmp_path):
    data, values = random_blocks("NVFP4", 12, 128)
    scales = torch.tensor([0.5, 3.0, -7.0])
    path = write_blocks(tmp_path, torch.cat([scales.view(torch.uint8), data.flatten()]))
    stored_scales = Extent.dense(path, 0, torch.float32, (3,))
    layout = BlockLayout(FORMATS["NVFP4"], (12, 128), (path, 12), scales=stored_scales)
    expected = values.view(3, 4, 128) * scales[:, None, None]
    assert torch.equal(load(layout.tensor((3, 4, 128))), expected)
    assert torch.equal(load(layout.tensor().narrow(0, 6, 4)), expected.flatten(0, 1)[6:10])


def test_rows_are_put_in_the_models_order(tmp_path):
    data, values = random_blocks("Q8_0", 48, 64)
    path = write_blocks(tmp_path, data)
    heads = BlockLayout(FORMATS["Q8_0"], (48, 64), (path, 0), head_rows=6)
    assert torch.equal(load(heads.tensor().narrow(0, 5, 5)), values[[5, 6, 8, 10, 7]])
    pairs = BlockLayout(FORMATS["Q8_0"], (48, 64), (path, 0), (path, data.numel() // 2))
    assert torch.equal(load(pairs.tensor((2, 24, 64))).flatten(0, 1), alternate_halves(values))


@pytest.mark.parametrize("direct", [False, True])
def test_slabs_hold_only_their_own_bytes(tmp_path, direct):
    data, values = random_blocks("Q4_0", 200, 256)
    path = write_blocks(tmp_path, data, ODD_OFFSET)
    halves = [(path, ODD_OFFSET), (path, ODD_OFFSET + data.numel() // 2)]
    stored = BlockLayout(FORMATS["Q4_0"], (200, 256), *halves).tensor()
    (matrix,) = matrices(stored.narrow(1, 128, 128), 4096, is_slice=True)
    assert sum(slab.num_bytes for slab in matrix.slabs) == data.numel() // 2
    parts = []
    with WeightFiles([path]) as files:
        for slab in matrix.slabs:
            slab_data = files.fetch(slab, allocate_host(3 * 4096), direct=direct)
            parts.append(slab.view(slab_data))
    assert torch.equal(torch.cat(parts), alternate_halves(values)[:, 128:])
