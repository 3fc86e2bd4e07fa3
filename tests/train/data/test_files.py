import gzip
import json
import random
from collections import Counter
from contextlib import nullcontext
from itertools import islice, pairwise

import pytest

from outsize.errors import InputError
from outsize.train.data.documents import InvalidRecord
from outsize.train.data.shapes import DataRules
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
        file = TextFile.inspect(path, DataRules())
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
    assert sorted(learned(epoch(dataset_of(tmp_path)))) == [b"one<end>two<end>", b"three<end>"]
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
    for check in (dataset.count, dataset.survey().require_usable):
        with pytest.raises(InputError, match=r"9 of 10 records .* 5% .* first is line 2 .* prompt"):
            check()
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
    assert "9 records" in warnings[-1]


def test_bad_bytes_cost_only_their_line(dataset_of, warnings, tmp_path):
    (tmp_path / "a.txt").write_bytes("the fïrst líne\n".encode() + b"caf\xe9\nthe third")
    assert documents(dataset_of(tmp_path)) == ["the fïrst líne\nthe third"]
    assert "line 2 of" in warnings[0]


@pytest.mark.parametrize("bad_line", [3, 301])
def test_a_nul_costs_only_its_line(dataset_of, warnings, tmp_path, bad_line):
    lines = [f"This is line {number} of a long and dull file.\n" for number in range(1, 601)]
    lines[bad_line - 1] = "Here is a \0.\n"
    (tmp_path / "a.txt").write_text("".join(lines))
    dataset = dataset_of(tmp_path, seq_len=32_000)
    total = dataset.survey().total
    assert (total.num_kept, total.num_skipped) == (599, 1)
    assert documents(dataset) == ["".join(line for line in lines if "\0" not in line)]
    [warning] = warnings
    assert f"line {bad_line} of" in warning
    assert "NUL" in warning


@pytest.mark.parametrize("num_ascii_lines", [30, 1000])
def test_a_windows_code_page_is_decoded(dataset_of, warnings, tmp_path, num_ascii_lines):
    text = "A plain line.\n" * num_ascii_lines + "We met at the café, and paid £5.\n" * 270
    (tmp_path / "a.txt").write_text(text, encoding="cp1252")
    assert documents(dataset_of(tmp_path, seq_len=32_000)) == [text]
    assert "Windows-1252" in warnings[0]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("a.json", lambda data: data.replace(b'"10"', b"10 oops"), "item 11 of"),
        ("a.json", lambda data: data[:-5], "item 300 of"),
        ("a.json.gz", lambda data: gzip.compress(data)[:-9], "Cannot read what follows"),
    ],
)
def test_a_file_that_cannot_be_read_to_its_end_stops_the_job(
    dataset_of, tmp_path, name, damage, cause
):
    records = [{"text": str(number), "padding": "-" * 40} for number in range(300)]
    (tmp_path / name).write_bytes(damage(json.dumps(records).encode()))
    with pytest.raises(InputError, match=cause):
        dataset_of(tmp_path).survey().require_usable()


@pytest.mark.parametrize(("num_good", "num_bad", "stops"), [(3, 1, 0), (95, 5, 0), (94, 6, 1)])
def test_only_a_small_share_may_be_skipped(dataset_of, tmp_path, num_good, num_bad, stops):
    write_lines(tmp_path / "a.jsonl", [{"text": "good"}] * 200)
    write_lines(tmp_path / "b.jsonl", [{"text": "good"}] * num_good + [{"text": 1}] * num_bad)
    survey = dataset_of(tmp_path).survey()
    counts = [(file.num_kept, file.num_skipped) for file in survey.files]
    assert counts == [(200, 0), (num_good, num_bad)]
    with pytest.raises(InputError, match=r"line 95 of .*b\.jsonl") if stops else nullcontext():
        survey.require_usable()


def test_a_datasets_folder_loses_its_card_and_its_held_out_splits(dataset_of, warnings, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "README.md").write_text("card")
    (tmp_path / "blood-test.md").write_text("note")
    (tmp_path / "more.csv").write_text("id,text\n1,table\n")
    (tmp_path / "prices.csv").write_text("id,price\n1,2\n")
    for name in ("train", "test-00000", "chat_valid"):
        write_lines(tmp_path / f"data/{name}.jsonl", [{"text": name}])
    texts = b"".join(learned(epoch(dataset_of(tmp_path)))).split(b"<end>")
    assert sorted(texts) == [b"", b"note", b"table", b"train"]
    [warning] = warnings
    assert all(name in warning for name in ("README", "prices", "test-00000", "chat_valid"))
    # A run that began under the first version of the rules goes on with the same files.
    assert len(dataset_of(tmp_path, version=1).survey().files) == 7


def test_a_folder_of_notes_keeps_its_readme(dataset_of, tmp_path):
    (tmp_path / "README.md").write_text("one")
    (tmp_path / "package.json").write_text('{"name": "notes"}')
    (tmp_path / "test.txt").write_text("two")
    assert documents(dataset_of(tmp_path)) == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("missing.txt", None, "does not exist"),
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\n \n", "nothing to train on"),
        ("a.jsonl", b'{"instruction": "x"}', "nothing to train on.*line 1.*instruction"),
        ("a.bin", bytes(range(256)), "not UTF-8"),
        ("a.csv", b"q,a\nx,y", "no column named text.*--fields.*'q,a'"),
        ("a.json", b'{"data": [{"text": "a"}], "test": [{"text": "b"}]}', "several lists"),
        ("a.gz", b"\x1f\x8b\x08", "damaged gzip"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_unusable_files(dataset_of, tmp_path, name, data, cause):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        dataset_of(tmp_path / name).count()
