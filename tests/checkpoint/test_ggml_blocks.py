import pytest
import torch

from outsize.backend.device.host import allocate_host
from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from outsize.checkpoint.slabs import matrices
from outsize.checkpoint.weight_files import WeightFiles
from tests.support.blocks import QUANTIZED, random_blocks


def _load(stored, path):
    with WeightFiles([str(path)]) as files:
        files.load(stored, values := torch.empty(stored.shape))
    return values


@pytest.mark.parametrize("name", QUANTIZED)
def test_values_are_those_of_the_gguf_library(name, tmp_path):
    data, expected = random_blocks(name, 6, 768)
    (path := tmp_path / "blocks").write_bytes(b"odd" + data.numpy().tobytes())
    stored = BlockLayout(FORMATS[name], (6, 768), (str(path), 3)).tensor()
    assert torch.equal(_load(stored, path), expected)
    assert torch.equal(
        _load(stored.transpose(0, 1).narrow(0, 250, 300).narrow(1, 1, 3), path),
        expected.T[250:550, 1:4],
    )


def test_rows_are_put_in_the_models_order(tmp_path):
    data, values = random_blocks("Q8_0", 48, 64)
    (path := tmp_path / "blocks").write_bytes(data.numpy().tobytes())
    heads = BlockLayout(FORMATS["Q8_0"], (48, 64), (str(path), 0), head_rows=6).tensor()
    assert torch.equal(_load(heads.narrow(0, 5, 5), path), values[[5, 6, 8, 10, 7]])
    pairs = BlockLayout(
        FORMATS["Q8_0"], (48, 64), (str(path), 0), (str(path), data.numel() // 2)
    ).tensor((2, 24, 64))
    assert torch.equal(
        _load(pairs, path).flatten(0, 1), torch.stack(values.chunk(2), 1).flatten(0, 1)
    )


@pytest.mark.parametrize("direct", [False, True])
def test_slabs_hold_only_their_own_bytes(tmp_path, direct):
    data, values = random_blocks("Q4_0", 200, 256)
    (path := tmp_path / "blocks").write_bytes(b"odd" + data.numpy().tobytes())
    stored = BlockLayout(
        FORMATS["Q4_0"], (200, 256), (str(path), 3), (str(path), 3 + data.numel() // 2)
    ).tensor()
    [matrix] = matrices(stored.narrow(1, 128, 128), 4096, is_slice=True)
    assert sum(slab.num_bytes for slab in matrix.slabs) == data.numel() // 2
    with WeightFiles([str(path)]) as files:
        parts = [
            slab.view(files.fetch(slab, allocate_host(3 * 4096), direct=direct))
            for slab in matrix.slabs
        ]
    assert torch.equal(torch.cat(parts), torch.stack(values.chunk(2), 1).flatten(0, 1)[:, 128:])
