"""Each family's GGUF, against what llama.cpp's converter wrote and against the original model."""

import json

import pytest
import torch

from outsize.checkpoint.gguf.families import FAMILIES, architectures
from outsize.checkpoint.resolve import open_source
from outsize.checkpoint.stored_tensor import files_of
from outsize.checkpoint.weight_files import WeightFiles
from outsize.model.config import read_config
from outsize.model.model_classes import auto_class
from outsize.utils.reporter import Reporter
from tests.compatibility.results import ROOT
from tests.support import gguf_models, ggufs, parity, tiny

RECORDINGS = gguf_models.recordings()


def load(path):
    """Return transformers' model with the config and the values that outsize reads from a file."""
    source = open_source(path, None, Reporter())
    config = read_config(source)
    if config.sub_configs:  # A file says nothing of the other parts, which would be full-sized.
        config = type(config)(
            **tiny.tiny_fields(type(config)) | {"text_config": config.text_config}
        )
    model = auto_class(config.model_type).from_config(config, dtype=torch.float32).eval()
    index = source.index()
    state = model.state_dict()
    source.check_tensors_used(state.keys())
    with WeightFiles(files_of(index.values())) as files:
        for key in index:
            files.load(index[key], state[key])
    return model


@pytest.mark.parametrize("name", gguf_models.MODELS)
@torch.no_grad()
def test_a_family_is_written_as_the_converter_does_and_read_back(name, tmp_path):
    recorded = RECORDINGS[name]
    original = gguf_models.model_of(name)
    ours = ggufs.save(original, tmp_path / "ours.gguf")
    summary = gguf_models.summarize(ours)
    assert summary["architecture"] == recorded["architecture"]
    assert summary["checksums"] == pytest.approx(recorded["checksums"], abs=0.01)

    # The tensors being the converter's, this file differs from its own only in their order.
    keys = dict.fromkeys(summary["keys"]) | recorded["keys"]
    metadata = {f"{summary['architecture']}.{key}": value for key, value in keys.items()}
    theirs = ggufs.save(original, tmp_path / "theirs.gguf", metadata=metadata)
    prompt = torch.tensor(parity.PROMPTS[1:2])
    expected = original(prompt).logits
    for path in (ours, theirs):
        parity.assert_close(load(path)(prompt).logits, expected)


def test_every_architecture_has_a_model_and_is_documented():
    assert sorted({each["architecture"] for each in RECORDINGS.values()}) == architectures()
    page = (ROOT / "docs/models.md").read_text()
    assert [name for name in architectures() if f"`{name}`" not in page] == []
    last_of_each = {family.architecture: family for family in FAMILIES}
    assert all(family.applies is None for family in last_of_each.values())


def test_stored_digests_of_a_config_stay_valid(tmp_path):
    """Batches and training runs hold a digest of these fields, as version 0.1.0 gave them."""
    released = json.loads((ROOT / "tests/checkpoint/gguf/released_configs.json").read_text())
    for name, fields in released.items():
        model = gguf_models.model_of(name)
        path = ggufs.save(model, tmp_path / f"{name}.gguf", "Q8_0", ggufs.BYTE_TOKENIZER)
        found = open_source(path, None, Reporter()).config_fields()
        assert json.dumps(found, sort_keys=True) == json.dumps(fields, sort_keys=True)


@pytest.mark.parametrize(
    ("name", "kind"), [("qwen3.5 moe", "Q4_0"), ("qwen3 next", "F16"), ("deepseek v3", "Q8_0")]
)
def test_reordered_and_split_matrices_stream(name, kind, tmp_path):
    model = gguf_models.model_of(name)
    builder = parity.prepare(ggufs.save(model, tmp_path / "tiny.gguf", kind))
    parity.assert_parity(builder, [parity.reference(model, parity.PROMPTS[0])], [parity.CHUNKED])


def test_reordered_heads_are_multiplied_as_they_are_stored(tmp_path):
    """Each value head is half a block of `out_proj`, so a slab for each would double its bytes."""
    path = ggufs.save(gguf_models.model_of("qwen3.5"), tmp_path / "tiny.gguf", "Q8_0")
    matrices = parity.prepare(path, slab_bytes=1 << 20).setup.traced_model.matrices
    for projection in ("in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj"):
        (matrix,) = matrices[f"model.layers.0.linear_attn.{projection}.weight"]
        (slab,) = matrix.slabs
        assert slab.num_bytes == matrix.shape[0] * matrix.shape[1] // 32 * 34
