import hashlib
import json
import shutil
import tracemalloc
from itertools import islice, pairwise

import pytest
import torch

from outsize.errors import InputError
from outsize.train.data import token_dataset
from outsize.train.data.rng import shuffled_index
from tests.train.data.reading import chat, epoch, ids, learned, write_lines

WINDOW_ROWS = 50


@pytest.fixture
def small_window(monkeypatch, small_bundles):
    """Make a window hold less than a bundle."""
    monkeypatch.setattr(token_dataset, "_WINDOW_TOKENS", 64 * WINDOW_ROWS)


def write_numbers(path, count, encoding="utf-8"):
    path.write_text(" ".join(f"{n:06}" for n in range(count)), encoding=encoding)
    return path


@pytest.fixture
def numbers(tmp_path):
    """Return a file of 329 rows, which are three of the `small_bundles`."""
    return write_numbers(tmp_path / "numbers.txt", 3000)


def test_a_shuffle_is_a_permutation():
    for length in (1, 2, 3, 16, 17, 100, 257):
        shuffled = [shuffled_index(index, length, "key") for index in range(length)]
        assert sorted(shuffled) == list(range(length))


@pytest.mark.usefixtures("small_window")
def test_every_epoch_has_the_same_rows_in_another_order(dataset_of, numbers):
    dataset = dataset_of(numbers, validation=0.1)
    rows = dataset.rows()
    first = ids(islice(rows, dataset.count()))
    second = ids(islice(rows, dataset.count()))
    other_seed = ids(epoch(dataset_of(numbers, validation=0.1, seed=1)))
    assert len(set(first)) == len(first)
    assert sorted(first) == sorted(second) == sorted(other_seed)
    assert first != second
    assert first != other_seed


@pytest.mark.usefixtures("small_window")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_position_continues_with_the_next_row(dataset_of, numbers, encoding):
    numbers.write_text(numbers.read_text(), encoding=encoding)
    dataset = dataset_of(numbers, validation=0.05)
    count = dataset.count()
    rows = dataset.rows()
    positions = []
    stream = []
    for _ in range(count + 3 * WINDOW_ROWS):
        positions.append(json.dumps(rows.position))
        stream.append(next(rows))

    around_a_window = (WINDOW_ROWS - 1, WINDOW_ROWS, WINDOW_ROWS + 1)
    around_an_epoch = (count - 1, count, count + 1, count + WINDOW_ROWS)
    length = WINDOW_ROWS + 10
    for start in (0, 1, *around_a_window, 194, *around_an_epoch):
        resumed = dataset_of(numbers, validation=0.05).rows(json.loads(positions[start]))
        assert ids(islice(resumed, length)) == ids(stream[start : start + length])


@pytest.mark.usefixtures("small_window")
def test_resuming_does_not_tokenize_what_came_before(dataset_of, numbers, tokenizer, monkeypatch):
    rows = dataset_of(numbers).rows()
    list(islice(rows, 312))
    lengths = []
    encode_stream = tokenizer.encode_stream

    def encode_and_record(pieces, **options):
        lengths.append(len(pieces[0]))
        return encode_stream(pieces, **options)

    monkeypatch.setattr(tokenizer, "encode_stream", encode_and_record)
    next(dataset_of(numbers).rows(rows.position))
    assert sum(lengths) < numbers.stat().st_size / 2


@pytest.mark.parametrize(
    ("version", "file_rows", "file_validation_rows"),
    [(1, "40b572eda33c", "b6f53e990b9f"), (2, "cac14929225d", "9bf1d9ecc9ef")],
)
def test_the_order_that_checkpoints_rely_on(
    dataset_of, tmp_path, version, file_rows, file_validation_rows
):
    """If this fails, earlier checkpoints would continue at the wrong row."""

    def digest(rows):
        values = [[tensor.tolist() for tensor in row] for row in rows]
        return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]

    write_numbers(tmp_path / "numbers.txt", 12_000)
    write_lines(
        tmp_path / "a.jsonl", [{"messages": chat(f"{n}?", "yes " * (n % 9))} for n in range(150)]
    )
    (tmp_path / "b.json").write_text(json.dumps([{"text": f"{n} " * 200} for n in range(330)]))
    found = []
    for source in (tmp_path, 20_000):
        dataset = dataset_of(source, seed=3, validation=0.02, version=version)
        rows = dataset.rows([1, 1, 0, 2, 5])
        found += [
            digest(islice(rows, 20)),
            rows.position,
            digest(dataset.validation_rows(5)),
            dataset.identity(),
        ]
    assert found == [
        file_rows,
        [1, 1, 0, 2, 25],
        file_validation_rows,
        "3932a10de11826721a35e751feb03811",
        "1a669e89c803",
        [1, 1, 0, 2, 25],
        "08c228657558",
        "f02d7fc5c7e4699add21713648b7b6a0",
    ]


@pytest.mark.usefixtures("small_bundles")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_sorted_file_is_mixed_beyond_one_window(dataset_of, tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(token_dataset, "_WINDOW_TOKENS", 2**16)
    write_numbers(tmp_path / "sorted.txt", 100_000, encoding)
    seen = [int(text.split()[1]) for text in learned(islice(dataset_of(tmp_path).rows(), 100))]
    assert max(seen) - min(seen) > 50_000
    assert 30 < sum(a < b for a, b in pairwise(seen)) < 70


@pytest.mark.usefixtures("small_bundles")
@pytest.mark.parametrize(("kind", "share"), [("text", 0.02), ("text", 0.5), ("synthetic", 0.02)])
def test_validation_rows_are_a_fixed_share_that_is_never_trained_on(
    dataset_of, tmp_path, kind, share
):
    source = write_numbers(tmp_path / "numbers.txt", 6000) if kind == "text" else 1600
    dataset = dataset_of(source, validation=share)
    everything = ids(epoch(dataset_of(source)))
    held = ids(dataset.validation_rows(10**6))
    assert sorted(held + ids(epoch(dataset))) == sorted(everything)
    assert len(held) / len(everything) == pytest.approx(share, rel=0.3)
    assert ids(dataset.validation_rows(7)) == held[:7]
    assert not list(dataset_of(source).validation_rows(7))


def test_one_row_is_not_held_out(dataset_of):
    dataset = dataset_of(1, validation=0.99)
    assert dataset.count() == 1
    assert not list(dataset.validation_rows(5))


def test_synthetic_rows(dataset_of):
    rows = epoch(dataset_of(70, vocabulary_size=50))
    assert len(set(ids(rows))) == 70
    assert {token for row in ids(rows) for token in row} == set(range(50))
    for row in rows:
        assert row.input_ids.dtype == torch.int64
        assert row.labels.equal(row.input_ids)


def test_identity_follows_content_and_not_location(dataset_of, tmp_path):
    numbers = write_numbers(tmp_path / "numbers.txt", 12_000)
    copy = shutil.copy(numbers, tmp_path / "copy.txt")
    assert dataset_of(copy).identity() == dataset_of(numbers).identity()
    copy.write_text(numbers.read_text().replace("010000", "010001"))
    assert dataset_of(copy).identity() != dataset_of(numbers).identity()


def test_memory_does_not_grow_with_a_file_or_a_line(dataset_of, tmp_path):
    path = tmp_path / "long.jsonl"
    path.write_text(json.dumps({"text": "x" * 25_000_000}) + '\n{"text": "short"}\n')
    dataset = dataset_of(path, seq_len=2048)
    tracemalloc.start()
    try:
        assert learned(epoch(dataset)) == [b"short<end>"]
        assert tracemalloc.get_traced_memory()[1] < dataset.held_bytes < 25_000_000
    finally:
        tracemalloc.stop()


def test_bad_input(dataset_of, numbers):
    with pytest.raises(InputError, match="token 257, and the model has 257"):
        dataset_of(numbers, vocabulary_size=257).count()
    with pytest.raises(InputError, match="position in the data is damaged"):
        dataset_of(numbers).rows({"row": 3})
    with pytest.raises(InputError, match="at least 0 and below 1"):
        dataset_of(numbers, validation=2)
    dataset = dataset_of(numbers)
    numbers.write_text("edited")
    with pytest.raises(InputError, match="changed during training"):
        dataset.rows()
