import hashlib
import json
import shutil
import tracemalloc
from itertools import islice, pairwise

import pytest
import torch

from outsize.errors import InputError
from outsize.train.data import token_dataset as corpus_module
from outsize.train.data.rng import shuffled
from tests.train.data.reading import chat, epoch, ids, learned, write_lines


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(corpus_module, "_WINDOW_TOKENS", 64 * 200)


@pytest.fixture
def numbers(tmp_path):
    path = tmp_path / "numbers.txt"
    path.write_text(" ".join(f"{n:06}" for n in range(12_000)))
    return path


def test_a_shuffle_is_a_permutation():
    for length in (1, 2, 3, 16, 17, 100, 257):
        assert sorted(shuffled(at, length, "key") for at in range(length)) == list(range(length))


@pytest.mark.usefixtures("small_window")
def test_every_epoch_has_the_same_rows_in_another_order(corpus_of, numbers):
    corpus = corpus_of(numbers, validation=0.1)
    rows = corpus.rows()
    first, second = (ids(islice(rows, corpus.count())) for _ in range(2))
    other_seed = ids(epoch(corpus_of(numbers, validation=0.1, seed=1)))
    assert len(set(first)) == len(first)
    assert sorted(first) == sorted(second) == sorted(other_seed)
    assert first != second and first != other_seed


@pytest.mark.usefixtures("small_window")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_position_continues_with_the_next_row(corpus_of, numbers, encoding):
    numbers.write_text(numbers.read_text(), encoding=encoding)
    corpus = corpus_of(numbers, validation=0.05)
    count, rows = corpus.count(), corpus.rows()
    positions, stream = zip(
        *((json.dumps(rows.position), next(rows)) for _ in range(count + 450)), strict=True
    )
    for at in (0, 1, 199, 200, 201, 777, count - 1, count, count + 1, count + 200):
        resumed = corpus_of(numbers, validation=0.05).rows(json.loads(positions[at]))
        assert ids(islice(resumed, 210)) == ids(stream[at : at + 210])


@pytest.mark.usefixtures("small_window")
def test_resuming_does_not_tokenize_what_came_before(corpus_of, numbers, tokenizer, monkeypatch):
    rows, lengths, encode = corpus_of(numbers).rows(), [], tokenizer.encode_stream
    list(islice(rows, 1250))
    monkeypatch.setattr(
        tokenizer,
        "encode_stream",
        lambda text, **k: lengths.append(len(text[0])) or encode(text, **k),
    )
    next(corpus_of(numbers).rows(rows.position))
    assert sum(lengths) < numbers.stat().st_size / 2


def test_the_order_that_checkpoints_rely_on(corpus_of, numbers, tmp_path):
    """If this fails, earlier checkpoints would continue at the wrong row."""

    def digest(rows):
        return hashlib.sha256(
            json.dumps([[each.tolist() for each in row] for row in rows]).encode()
        ).hexdigest()[:12]

    write_lines(
        tmp_path / "a.jsonl", [{"messages": chat(f"{n}?", "yes " * (n % 9))} for n in range(150)]
    )
    (tmp_path / "b.json").write_text(json.dumps([{"text": f"{n} " * 200} for n in range(330)]))
    found = []
    for source in (tmp_path, 20_000):
        corpus = corpus_of(source, seed=3, validation=0.02)
        rows = corpus.rows([1, 1, 0, 2, 5])
        found += [
            digest(islice(rows, 20)),
            rows.position,
            digest(corpus.validation_rows(5)),
            corpus.identity(),
        ]
    assert found == [
        "40b572eda33c",
        [1, 1, 0, 2, 25],
        "b6f53e990b9f",
        "3932a10de11826721a35e751feb03811",
        "1a669e89c803",
        [1, 1, 0, 2, 25],
        "08c228657558",
        "f02d7fc5c7e4699add21713648b7b6a0",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_sorted_file_is_mixed_beyond_one_window(corpus_of, tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(corpus_module, "_WINDOW_TOKENS", 2**18)
    (tmp_path / "sorted.txt").write_text(
        " ".join(f"{n:06}" for n in range(400_000)), encoding=encoding
    )
    seen = [int(text.split()[1]) for text in learned(islice(corpus_of(tmp_path).rows(), 100))]
    assert max(seen) - min(seen) > 200_000
    assert 30 < sum(a < b for a, b in pairwise(seen)) < 70


@pytest.mark.parametrize(("kind", "share"), [("text", 0.02), ("text", 0.5), ("synthetic", 0.02)])
def test_validation_rows_are_a_fixed_share_that_is_never_trained_on(
    corpus_of, numbers, kind, share
):
    source = numbers if kind == "text" else 6400
    corpus, everything = corpus_of(source, validation=share), ids(epoch(corpus_of(source)))
    held = ids(corpus.validation_rows(10**6))
    assert sorted(held + ids(epoch(corpus))) == sorted(everything)
    assert len(held) / len(everything) == pytest.approx(share, rel=0.3)
    assert ids(corpus.validation_rows(7)) == held[:7]
    assert not list(corpus_of(source).validation_rows(7))


def test_one_row_is_not_held_out(corpus_of):
    corpus = corpus_of(1, validation=0.99)
    assert (corpus.count(), list(corpus.validation_rows(5))) == (1, [])


def test_synthetic_rows(corpus_of):
    rows = epoch(corpus_of(70, vocabulary_size=50))
    assert len(set(ids(rows))) == 70
    assert {token for row in ids(rows) for token in row} == set(range(50))
    assert all(
        row.input_ids.dtype == torch.int64 and row.labels.equal(row.input_ids) for row in rows
    )


def test_identity_follows_content_and_not_place(corpus_of, numbers, tmp_path):
    copy = shutil.copy(numbers, tmp_path / "copy.txt")
    assert corpus_of(copy).identity() == corpus_of(numbers).identity()
    copy.write_text(numbers.read_text().replace("010000", "010001"))
    assert corpus_of(copy).identity() != corpus_of(numbers).identity()


def test_memory_does_not_grow_with_a_file_or_a_line(corpus_of, tmp_path):
    path = tmp_path / "long.jsonl"
    path.write_text(json.dumps({"text": "x" * 25_000_000}) + '\n{"text": "short"}\n')
    corpus = corpus_of(path, seq_len=2048)
    tracemalloc.start()
    try:
        assert learned(epoch(corpus)) == [b"short<end>"]
        assert tracemalloc.get_traced_memory()[1] < corpus.held_bytes < 25_000_000
    finally:
        tracemalloc.stop()


def test_bad_input(corpus_of, numbers):
    with pytest.raises(InputError, match="token 257, and the model has 257"):
        corpus_of(numbers, vocabulary_size=257).count()
    with pytest.raises(InputError, match="position in the data is damaged"):
        corpus_of(numbers).rows({"row": 3})
    with pytest.raises(InputError, match="at least 0 and below 1"):
        corpus_of(numbers, validation=2)
    corpus = corpus_of(numbers)
    numbers.write_text("edited")
    with pytest.raises(InputError, match="changed during training"):
        corpus.rows()
