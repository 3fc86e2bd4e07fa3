import gzip
import json
import random
from collections import Counter
from itertools import islice, pairwise

import pytest

from outsize.errors import InputError
from outsize.train.data.documents import InvalidRecord
from outsize.train.data.text import TextFile
from tests.train.data.reading import documents, epoch, learned, write_lines

TEXTS = ["Why?\nBecause.", "¿qué? 空 🙂"]
RECORDS = [{"id": 1, "text": TEXTS[0]}, {"Text": TEXTS[1]}]
LINES = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")],
)
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "\n".join(TEXTS), ["\n".join(TEXTS)]),
        ("a.jsonl", LINES, TEXTS),
        ("no-ending", LINES, TEXTS),
        ("a.json", json.dumps(RECORDS, indent=2), TEXTS),
        ("a.json", json.dumps(TEXTS), TEXTS),
    ],
    ids=["text", "lines", "unnamed", "array", "strings"],
)
def test_files_as_people_save_them(
    dataset_of, warnings, tmp_path, name, text, expected, encoding, newline, compress
):
    path = tmp_path / (name if compress is bytes else f"{name}.gz")
    path.write_bytes(compress(text.replace("\n", newline).encode(encoding)))
    assert documents(dataset_of(path)) == expected
    assert not warnings


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("seed", range(12))
def test_ranges_of_bytes_add_up_to_the_file(tmp_path, seed, newline):
    rng = random.Random(seed)
    text = "".join(rng.choices("aé🙂\r\n" + " " * (seed % 3), k=1 + 5 * seed))
    cuts = rng.sample(range(4, 600), 600 // (2 + seed))

    def read(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode("utf-8-sig"))
        file = TextFile.inspect(path)
        edges = sorted({0, file.num_bytes, *(cut for cut in cuts if cut < file.num_bytes)})
        found = []
        for start, stop in pairwise(edges):
            found += file.documents_between(start, stop)
        return found

    passages = read("ranges.txt", text)
    assert "".join(each.text for each in passages) == text.replace("\r\n", "\n").replace("\r", "\n")
    assert [each.ends_text for each in passages] == [False] * (len(passages) - 1) + [True]
    words = text.split(" ")
    lines = [json.dumps({"text": word}) for word in words]
    *good, bad = read("ranges.jsonl", newline.join([*lines, "oops"]))
    assert [each.text for each in good] == words
    assert isinstance(bad, InvalidRecord)
    assert bad.location().startswith(f"line {len(words) + 1} of")


@pytest.mark.usefixtures("small_bundles")
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.jsonl", "a.json"])
def test_no_text_is_lost_or_repeated(dataset_of, tmp_path, name):
    """Each file has several bundles, and the padding gives the JSON array two sweeps."""
    texts = [f"{n} é空 " * (n % 50) + "." for n in range(130)]
    records = [{"text": text, "padding": "-" * 400} for text in texts]
    if name == "a.json":
        content = json.dumps(records)
    elif name == "a.jsonl":
        content = "\n".join(map(json.dumps, records))
    else:
        content = "".join(texts)
        texts = [content]
    data = content.encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)

    found = b"".join(learned(epoch(dataset_of(tmp_path / name))))
    expected = "".join(f"{text}<end>" for text in texts)
    assert Counter(found) == Counter(expected.encode())


def test_a_folder(dataset_of, warnings, tmp_path):
    files = {
        "b.md": b"two",
        "a/deep/one.txt": b"one",
        "c.jsonl": b'{"text": "three"}',
        "empty.txt": b"",
        "blank.txt": b" \n",
        ".git/config": b"no",
        "photo.png": b"\x89PNG\r\n\x1a\n\0\0\0\r",
        "paper.pdf": b"%PDF-1.4\n",
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert documents(dataset_of(tmp_path)) == ["one", "two", "three"]
    (warning,) = warnings
    assert all(name in warning for name in (".git", "photo.png", "paper.pdf"))


def test_bad_rows_are_reported_once_by_line(dataset_of, warnings, tmp_path):
    bad = [
        {"prompt": "x"},
        {"text": 3},
        {"messages": "hi"},
        {"messages": [{"role": "user", "content": "x"}]},
    ]
    path = write_lines(
        tmp_path / "a.jsonl", [{"text": "good"}, *bad, {"text": "\ud800"}, *[None] * 4]
    )
    dataset = dataset_of(path)
    assert learned(islice(dataset.rows(), 3)) == [b"good<end>"] * 3
    assert dataset.count() == 1
    causes = [
        "fields are: prompt",
        "text is int",
        "must be a list",
        "role assistant",
        "not valid Unicode",
    ]
    for line, (warning, cause) in enumerate(zip(warnings, causes, strict=False), 2):
        assert warning.startswith(f"Skipped line {line} of {path}")
        assert cause in warning
    assert len(warnings) == 7
    assert "9 rows" in warnings[-1]


def test_bad_bytes_cost_only_their_line(dataset_of, warnings, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"the first line\ncaf\xe9\nthe third")
    assert documents(dataset_of(tmp_path)) == ["the first line\nthe third"]
    assert "line 2 of" in warnings[0]


def test_a_file_that_is_cut_short_gives_what_it_has(dataset_of, warnings, tmp_path):
    (tmp_path / "a.json").write_text('[{"text": "one"}, {"text": "tw')
    assert documents(dataset_of(tmp_path)) == ["one"]
    assert "from item 2 of" in warnings[0]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("missing.txt", None, "does not exist"),
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\n \n", "nothing to train on"),
        ("a.jsonl", b'{"instruction": "x"}', "nothing to train on.*line 1.*instruction"),
        ("a.bin", bytes(range(256)), "not UTF-8"),
        ("a.csv", b"text\nx", "JSON Lines or Parquet"),
        ("a.gz", b"\x1f\x8b\x08", "damaged gzip"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_unusable_files(dataset_of, tmp_path, name, data, cause):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        dataset_of(tmp_path / name).rows()
