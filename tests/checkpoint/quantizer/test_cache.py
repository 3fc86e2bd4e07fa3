"""The cache is whole or absent, built once, and rebuilt with a reason if stale or damaged."""

import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import outsize
from outsize.checkpoint.quantizer import cache
from outsize.checkpoint.quantizer.cache_dir import QuantCacheDir
from outsize.checkpoint.quantizer.layout import cache_layout
from outsize.checkpoint.quantizer.scheme import MatrixKind, QuantScheme
from outsize.checkpoint.source import CheckpointSource
from outsize.checkpoint.weight_files import WeightFiles
from outsize.cli.main import app
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.inference.startup.engine_builder import open_builder
from outsize.options import Options
from outsize.utils.reporter import Reporter
from tests.checkpoint.quantizer.test_weights import rounded
from tests.checkpoint.test_hub import hub  # noqa: F401

VERSION_1 = Path(__file__).with_name("version_1")
"""A tiny GPT-2, and the cache made of it when its file's time was 0. Never make it again."""


class CachedModel:
    """A model's folder, and the int4 cache of its matrices."""

    def __init__(self, model, scratch):
        self.model = model
        self.reporter = mock.Mock(wraps=Reporter())
        self.cache = cache.QuantCache(scratch, str(model), "int4", self.reporter)
        self.path = self.cache.path

    def provide(self):
        index = CheckpointSource("model", self.model).index()
        kinds = {
            name: MatrixKind("block") for name, stored in index.items() if len(stored.shape) == 2
        }
        return self.cache.provide(cache_layout(index, kinds, QuantScheme.asked("int4")), index)

    @property
    def num_builds(self):
        return sum(call.args[0] == "Quantizing" for call in self.reporter.progress.call_args_list)

    def files(self):
        return [path.name for path in self.path.parent.glob("[!.]*")]


@pytest.fixture
def cached(copy_of_llama, tmp_path):
    return CachedModel(copy_of_llama, tmp_path)


def flip(path, offset, keep_time=False):
    """Change one bit of a file. Its time moves on by a second, or else stays as it was."""
    data = bytearray(path.read_bytes())
    mtime_ns = path.stat().st_mtime_ns
    data[offset] ^= 2
    path.write_bytes(data)
    os.utime(path, ns=(0, mtime_ns if keep_time else mtime_ns + 10**9))


def replace_weights(cached):
    path = cached.model / "model.safetensors"
    mtime_ns = path.stat().st_mtime_ns
    (head,) = CheckpointSource("", cached.model).index()["lm_head.weight"].extents
    flip(path, head.offset + head.num_bytes // 2, keep_time=True)
    assert path.stat().st_mtime_ns == mtime_ns


DAMAGE = {
    "is truncated: it has 0 bytes": lambda cached: os.truncate(cached.path, 0),
    "is truncated: it has 9,000 of": lambda cached: os.truncate(cached.path, 9000),
    "has a damaged header": lambda cached: flip(cached.path, 0),
    "a damaged header": lambda cached: flip(cached.path, -20),
    "damaged header": lambda cached: flip(cached.path, 23),
    "has format version 3": lambda cached: flip(cached.path, 8),
    "is damaged in lm_head.weight": lambda cached: flip(cached.path, 4096 + 4500),
    "damaged in lm_head.weight": lambda cached: flip(cached.path, 4096 + 9000, keep_time=True),
    "is stale": lambda cached: flip(cached.model / "model.safetensors", -1),
    "files have changed": replace_weights,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_large_cache_is_made_again_with_the_cause(cause, cached, monkeypatch):
    monkeypatch.setattr(cache, "_ALWAYS_CHECKED_BYTES", 0)
    layout = cached.provide()
    DAMAGE[cause](cached)
    assert cached.provide() == layout == cached.provide()
    (warning,) = cached.reporter.warn.call_args_list
    assert cause in warning.args[0]
    assert cached.num_builds == 2
    assert cached.files() == [cached.path.name]


def test_several_that_want_it_at_once_make_it_once(cached):
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(CachedModel.provide, [cached] * 3)
    assert others == [first] * 2
    assert cached.num_builds == 1


@pytest.mark.parametrize("is_nameless", [True, False])
def test_a_full_disk_leaves_nothing_and_neither_would_a_kill(is_nameless, cached, monkeypatch):
    if not is_nameless:
        monkeypatch.setattr(QuantCacheDir, "_open_nameless", lambda _: None)
    cached.path.parent.mkdir()
    (cached.path.parent / "killed-int8-0123456789.draft").touch()

    def fill_up(_):
        unfinished = [] if is_nameless else [cached.path.with_suffix(".draft").name]
        assert cached.files() == unfinished
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        mock.patch.object(cache, "write_through", fill_up),
        pytest.raises(OutsizeError, match="No space left"),
    ):
        cached.provide()
    assert not cached.files()
    assert cached.provide()
    assert cached.files() == [cached.path.name]


def test_too_little_disk_is_said_before_anything_is_made(llama, tmp_path):
    options = Options(quantize="int8", scratch=tmp_path, disk="100KiB", context=64)
    with (
        open_builder(llama, options, Reporter()) as job,
        pytest.raises(BudgetError, match="its quantized"),
    ):
        job.start(job.plan(job.open_workload()))
    assert not list(tmp_path.iterdir())


def test_the_plan_from_before_the_download_is_the_one_that_runs(hub, tmp_path):  # noqa: F811
    options = {"quantize": "int4", "scratch": tmp_path, "context": 64, **hub.options}
    plan = outsize.plan("org/model", **options)
    assert plan.download_bytes and not QuantCacheDir(tmp_path).entries()
    with outsize.load("org/model", **options) as model:
        assert (
            model._loaded.builder.setup.traced_model.weights_bytes
            == plan.weights_bytes
            < 1.2 * plan.parameters
        )
        assert model.score([1], [2])[0] < 0
    (entry,) = QuantCacheDir(tmp_path).entries()
    assert entry.model == "org/model" and entry.bytes <= plan.planned_peak.disk


def test_a_cache_of_version_1_opens(tmp_path):
    model, reporter = shutil.copytree(VERSION_1, tmp_path / "model"), mock.Mock(wraps=Reporter())
    os.utime(model / "model.safetensors", (0, 0))
    with open_builder(model, Options(quantize="int4", scratch=tmp_path), reporter) as builder:
        (path := builder.setup.traces.variants.cache("int4").path).parent.mkdir()
        shutil.copyfile(model / "int4.blocks", path)
        builder.setup.download()
    assert path.read_bytes() == (model / "int4.blocks").read_bytes()
    with WeightFiles([str(path)]) as files:
        for name, source in load_file(model / "model.safetensors").items():
            if source.ndim == 2:
                files.load(
                    builder.setup.traced_model.stored[name], found := torch.empty(source.shape)
                )
                assert found.equal(
                    rounded(source, "Q4_0", True) if ".h." in name else rounded(source, "Q8_0")
                )


def test_the_command_lists_and_clears_only_caches(cached, llama, tmp_path):
    def invoke(*words):
        return CliRunner().invoke(app, ["cache", "--scratch", str(tmp_path), *words])

    def output(*words):
        result = invoke(*words)
        assert result.exception is None
        return result.stdout

    def report(*words):
        return json.loads(output(*words, "--json"))

    folder = cached.path.parent
    assert report("--clear", "all")["entries"] == []
    assert not folder.exists()

    cached.provide()
    other = CachedModel(llama, tmp_path)
    other.provide()
    (folder / "broken-int8-0123456789.blocks").write_bytes(b"?" * 99)
    (folder / "mine.blocks").touch()
    listed = {entry["name"]: entry for entry in report()["entries"]}
    assert len(listed) == 3
    assert listed[cached.path.stem]["model"] == str(cached.model)
    assert listed[cached.path.stem]["bytes"] == cached.cache.disk_bytes()
    assert "has a damaged header" in output()

    assert isinstance(invoke("--clear", "mine").exception, InputError)
    assert "Cleared 1 cache " in output("--clear", str(cached.model))
    assert not cached.path.exists()
    cleared = report("--clear", other.path.stem)["cleared"]
    assert [entry["name"] for entry in cleared] == [other.path.stem]
    assert not report("--clear", "all")["entries"]
    assert cached.files() == ["mine.blocks"]
