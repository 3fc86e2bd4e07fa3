"""Putting off imports changes when modules load, and nothing else."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

from outsize.utils import import_caches

PROGRAM = """
import json, sys
from outsize.utils.quick_imports import defer_unused_imports
defer_unused_imports()
import torch, transformers
from transformers import LlamaForCausalLM, modeling_utils

unused = ["torch._dynamo.eval_frame", "torch.distributed.fsdp", "accelerate"]
loaded = [name for name in unused if name in sys.modules]
model = LlamaForCausalLM.from_pretrained(sys.argv[1], device_map="cpu")
print(json.dumps({
    "loaded": loaded,
    "names": sorted(transformers.__all__),
    "logits": model(torch.tensor([[5, 6]])).logits[0, -1].tolist(),
    "compiled": torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)).item(),
}))
"""


@pytest.mark.parametrize("cache", ["damaged", pytest.param("kept", marks=pytest.mark.slow)])
def test_what_is_put_off_loads_when_it_is_used(llama, plain_llama, tmp_path, cache):
    cache_path = tmp_path / "outsize" / f"transformers-classes-v1.{sys.implementation.cache_tag}"
    cache_path.parent.mkdir()
    cache_path.write_text("[1")
    for _ in range(2 if cache == "kept" else 1):
        output = subprocess.check_output(
            [sys.executable, "-c", PROGRAM, str(llama)],
            env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        )
    result = json.loads(output)
    assert result["loaded"] == []
    assert result["names"] == sorted(transformers.__all__)
    expected = plain_llama(torch.tensor([[5, 6]])).logits[0, -1].tolist()
    assert result["logits"] == pytest.approx(expected, abs=1e-5)
    assert result["compiled"] == 2


def test_dataclasses_are_the_same_from_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for default in (1, 2):
        with import_caches.caching_dataclass_methods():
            point = dataclasses.make_dataclass("Point", [("x", int, default)], frozen=True)
        assert (repr(point()), point(3) == point(3)) == (f"Point(x={default})", True)
        monkeypatch.setattr(import_caches, "compile", None, raising=False)  # None may follow.
