"""Lookups in a quantized embedding table, against the gguf library's decoding of all of it."""

from types import SimpleNamespace
from unittest import mock

import gguf
import pytest
import torch

from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from outsize.checkpoint.slabs import matrices
from outsize.checkpoint.weight_files import WeightFiles
from outsize.memory.weights.row_lookup import RowLookup

SHAPE = (96, 4096)  # Sixteen rows of this width are decoded at once.
IDS = torch.tensor([[95, 0, 7, 7, *range(40, 10, -1), 95]])
FIRST_SLAB_ROWS = 48


@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize("format_name", ["Q8_0", "Q4_1"])
def test_rows_are_decoded_together_and_read_once(format_name, is_resident, tmp_path):
    kind = gguf.GGMLQuantizationType[format_name]
    values = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    packed = gguf.quantize(values.numpy(), kind)
    path = tmp_path / "table"
    path.write_bytes(packed.tobytes())
    row_bytes = packed.shape[1]
    layout = BlockLayout(FORMATS[format_name], SHAPE, (str(path), 0))
    (matrix,) = matrices(layout.tensor(), FIRST_SLAB_ROWS * row_bytes)

    with WeightFiles([str(path)]) as files:
        resident = {}
        if is_resident:
            for slab in matrix.slabs:
                resident[slab] = torch.empty(slab.num_bytes, dtype=torch.uint8)
                files.read(slab, resident[slab])
        reads = []
        disk = SimpleNamespace(add_bytes_read=reads.append)
        store = SimpleNamespace(files=files, resident=resident, in_ram=resident, disk=disk)
        with mock.patch.object(layout, "decode", wraps=layout.decode) as decode:
            rows = RowLookup(store).lookup(IDS, IDS.flatten().tolist(), matrix, torch.float32)

    assert rows.equal(torch.from_numpy(gguf.dequantize(packed, kind))[IDS])
    assert decode.call_count == 3  # for the 32 rows in the first slab, and the one in the second
    assert sum(reads) == (0 if is_resident else len(IDS.unique()) * row_bytes)
