"""The kinds of data that need another package."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from outsize.errors import InputError
from tests.train.data.reading import chat, epoch, ids, learned, write_lines


@pytest.fixture
def write_parquet():
    arrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")

    def write(path, rows, **options):
        parquet.write_table(arrow.Table.from_pylist(rows), path, **options)

    return write


@pytest.mark.usefixtures("small_bundles")
@pytest.mark.parametrize("row_group_size", [7, 1000])
def test_parquet_text(dataset_of, warnings, write_parquet, tmp_path, row_group_size):
    """Small row groups are joined into several runs, and the large one is read in two sweeps."""
    texts = [f"{n} " * 42 for n in range(450)]
    rows = [{"id": 0, "text": text} for text in [*texts, None]]
    write_parquet(tmp_path / "a.parquet", rows, row_group_size=row_group_size)
    found = b"".join(learned(epoch(dataset_of(tmp_path))))
    assert Counter(found) == Counter("<end>".join([*texts, ""]).encode())
    assert "row 451 of" in warnings[0]


def test_parquet_messages_equal_json_lines(dataset_of, write_parquet, tmp_path):
    rows = [{"messages": chat(f"{n}?", "yes")} for n in range(20)]
    rows[3]["messages"][0]["name"] = "Ada"
    write_parquet(tmp_path / "a.parquet", rows)
    from_parquet = dataset_of(tmp_path / "a.parquet")
    from_json = dataset_of(write_lines(tmp_path / "b", rows))
    assert ids(epoch(from_parquet)) == ids(epoch(from_json))


def test_unusable_parquet(dataset_of, write_parquet, tmp_path):
    path = tmp_path / "a.parquet"
    write_parquet(path, [{"content": "x"}])
    with pytest.raises(InputError, match=r"no column named text or messages.* It has: content"):
        dataset_of(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="not a whole Parquet file"):
        dataset_of(path)


def write_chunks(folder, arrays):
    litdata = pytest.importorskip("litdata")
    cache = litdata.streaming.Cache(
        str(folder), chunk_bytes=3000, item_loader=litdata.TokensLoader()
    )
    for number, array in enumerate(arrays):
        cache[number] = array
    cache.done()
    cache.merge()


@pytest.mark.parametrize(
    "kind", [lambda ids: torch.tensor(ids, dtype=torch.int32), lambda ids: np.array(ids, "u2")]
)
def test_litdata_chunks_give_every_token_in_order(dataset_of, tmp_path, kind):
    write_chunks(tmp_path, [kind(range(start, start + 101)) for start in range(0, 5050, 101)])
    rows = epoch(dataset_of(tmp_path, seq_len=8, vocabulary_size=5050))
    runs = sorted(row.labels[row.labels >= 0].tolist() for row in rows)
    assert [token for run in runs for token in run] == list(range(5050))
    if sys.platform == "linux":  # A chunk that stays mapped counts against the budget.
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    with pytest.raises(InputError, match="the model has 5,049"):
        dataset_of(tmp_path, vocabulary_size=5049).count()


def test_unusable_litdata(dataset_of, tmp_path):
    write_chunks(tmp_path / "train", [torch.arange(100)])
    with pytest.raises(InputError, match="train holds litdata chunks"):
        dataset_of(tmp_path)
    next(tmp_path.glob("train/*.bin")).unlink()
    with pytest.raises(InputError, match="missing or cut short"):
        dataset_of(tmp_path / "train")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Return a folder that stands for every dataset, and the ids that are asked for."""
    datasets = pytest.importorskip("datasets")
    load = datasets.load_dataset_builder
    asked = []
    folder = tmp_path / "repo"
    folder.mkdir()

    def load_folder(repo, config, revision):
        asked.append((repo, config, revision))
        return load(str(folder), cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset_builder", load_folder)
    return folder, asked


def test_a_hub_dataset(dataset_of, hub):
    folder, asked = hub
    for name in ("train-0", "train-1", "test-0"):
        write_lines(folder / f"{name}.jsonl", [{"text": f"{name} {n}", "id": n} for n in range(2)])
    rows = epoch(dataset_of("org/name"))
    assert sorted(learned(rows)) == [
        b"train-0 0<end>train-0 1<end>",
        b"train-1 0<end>train-1 1<end>",
    ]
    assert learned(epoch(dataset_of("org/name:en:test@v1"))) == [b"test-0 0<end>test-0 1<end>"]
    assert asked == [("org/name", None, None), ("org/name", "en", "v1")]
    with pytest.raises(InputError, match="no split named dev, only train, test"):
        dataset_of("org/name::dev")


@pytest.mark.parametrize(
    ("module", "extra", "source"),
    [
        ("pyarrow.parquet", "parquet", "a.parquet"),
        ("litdata", "litdata", "index.json"),
        ("datasets", "datasets", "o/n"),
    ],
)
def test_a_missing_extra_is_named(dataset_of, tmp_path, monkeypatch, module, extra, source):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.chdir(tmp_path)
    if "/" not in source:
        (tmp_path / source).write_text('{"chunks": []}')
    with pytest.raises(InputError, match=rf"pip install 'outsize\[{extra}\]'"):
        dataset_of(source)
