import gzip
import json

import pytest

from outsize.errors import InputError
from outsize.tools.batch.prompt_template import PromptTemplate
from outsize.tools.batch.records import InputFile
from outsize.tools.batch.row_settings import read_sampling
from outsize.tools.batch.rows import make_row

PROMPTS = ["Why, oh why?", 'Say "é"; twice', "空"]
OBJECTS = [{"prompt": prompt} for prompt in PROMPTS]
QUOTED = ['"Why, oh why?"', '"Say ""é""; twice"', "空"]
FILES = {
    "lines.jsonl": "\n".join(map(json.dumps, OBJECTS)),
    "capitals.jsonl": "\n\n".join(json.dumps({"Prompt": prompt, "label": 1}) for prompt in PROMPTS)
    + "\n \n",
    "strings.jsonl": "\n".join(map(json.dumps, PROMPTS)),
    "array.json": json.dumps(OBJECTS, indent=2),
    "array.jsonl": json.dumps(OBJECTS),
    "strings.json": json.dumps(PROMPTS, ensure_ascii=False),
    "indented.json": "\n".join(json.dumps(each, indent=1) for each in OBJECTS),
    "no_ending": "\n".join(map(json.dumps, OBJECTS)),
    "plain.txt": "\n\n".join(PROMPTS) + "\n",
    "one_column.csv": "prompt\n" + "\n".join(QUOTED),
    "commas.csv": "topic,prompt\n" + "".join(f"x, {cell}\n,\n" for cell in QUOTED),
    "titled.csv": "My prompts, March;;\n\nTopic; Prompt ;\n"
    + "".join(f"x;{cell};\n" for cell in QUOTED),
    "tabs.tsv": "prompt\ttopic\n" + "".join(f"{cell}\tx\n" for cell in QUOTED),
}


def rows_of(tmp_path, name, data, max_characters=1000, template=None):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    template = template and PromptTemplate(template)
    file = InputFile(tmp_path / name, max_characters, template.keys if template else ())
    return [make_row(record, template) for record in file.records()]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_files_as_people_save_them(tmp_path, name, encoding, newline):
    rows = rows_of(tmp_path, name, FILES[name].replace("\n", newline).encode(encoding))
    assert [(row.prompt, row.problem) for row in rows] == [(prompt, None) for prompt in PROMPTS]


def test_a_large_array_is_read_in_pieces(tmp_path):
    prompts = [f"{number} " + "é" * (number % 900) for number in range(2000)]
    assert [
        row.prompt for row in rows_of(tmp_path, "in.json", json.dumps(prompts), 10_000)
    ] == prompts


def test_ids_and_settings(tmp_path):
    body = {
        "model": "any",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 5,
        "n": 1,
    }
    lines = [
        {"id": 0, "prompt": "a", "seed": 3},
        {"custom_id": "r", "url": "/v1/chat/completions", "body": body},
    ]
    lines += [
        {"custom_id": "s", "url": "/v1/completions", "body": {"prompt": "b"}},
        {"prompt": "c"},
    ]
    rows = rows_of(tmp_path, "in.jsonl", "\n\n".join(map(json.dumps, lines)))
    expected = [
        (0, False, {"seed": 3}),
        ("r", False, {"max_new_tokens": 5}),
        ("s", True, {}),
        (7, False, {}),
    ]
    assert [(row.id, row.raw, read_sampling(row.sampling)) for row in rows] == expected
    [row] = rows_of(
        tmp_path, "in.csv", 'ID,Prompt,Max New Tokens,ignore_eos,stop\n007,"a\n\nb",5,TRUE,1'
    )
    assert (row.id, row.prompt, read_sampling(row.sampling)) == (
        "007",
        "a\n\nb",
        {"max_new_tokens": 5, "ignore_eos": True, "stop": "1"},
    )


@pytest.mark.parametrize(
    ("name", "bad", "problem"),
    [
        ("in.jsonl", '{"prompt": ', "not valid JSON"),
        ("in.jsonl", '{"text": "a"}', "Its fields are text"),
        ("in.jsonl", '{"prompt": "a", "messages": []}', "both"),
        ("in.jsonl", '{"body": {"prompt": "a", "n": 2}}', "asks for n"),
        ("in.jsonl", '{"url": "/v1/embeddings", "body": {"input": "a"}}', "no completion"),
        ("in.txt", "x" * 100_000, "more than 1,000 characters"),
        ("in.csv", "Hello, you", "Line 3 has 2 cells"),
        ("in.csv", '"Hello" you', "Line 3 is not valid CSV"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_spoils_only_itself(tmp_path, name, bad, problem):
    rows = rows_of(tmp_path, name, "prompt\n" * name.endswith("csv") + f'"a"\n{bad}\n"b"\n')
    assert [(row.number, row.problem is None) for row in rows] == [(1, True), (2, False), (3, True)]
    assert problem in rows[1].problem


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "in.csv",
            "question,answer\na,b",
            "no column named prompt. Its first line is 'question,answer'",
        ),
        ("in.csv", "prompt,Prompt\na,b", "2 columns named prompt"),
        ("in.csv", 'prompt\n"a\nb\nc', "quote that opens on line 2"),
        ("in.json", '[{"prompt": "a"}, {"prompt": ', "Item 2 .* not valid JSON"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        rows_of(tmp_path, name, text)


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("in.csv", "id;prompt\r\ncafé;Grüße, André".encode("cp1252"), ("café", "Grüße, André")),
        ("in.jsonl.gz", gzip.compress(b'{"id": "a", "prompt": "b"}'), ("a", "b")),
        ("in.tsv", 'id\tprompt\na\t"Hi" she said', ("a", '"Hi" she said')),
        ("in.csv", "x" * 140_000 + "\nid,prompt\na,b", ("a", "b")),
    ],
    ids=["code page", "gzip", "stray quote", "long title"],
)
def test_awkward_files(tmp_path, name, data, expected):
    [row] = rows_of(tmp_path, name, data, 200_000)
    assert (row.id, row.prompt) == expected


@pytest.mark.parametrize(
    ("key", "cell", "expected"),
    [
        ("max_tokens", "12.0", 12),
        ("max_tokens", "12,0", 12),
        ("temperature", "0,7", 0.7),
        ("temperature", "1.000", 1.0),
        ("seed", " 12345678901234567891", 12345678901234567891),
        ("ignore_eos", "True", True),
        ("think", "High", "high"),
        ("think", "FALSE", False),
        ("max_tokens", "TRUE", "max_tokens is"),
        ("max_tokens", "0", "max_tokens is 0,"),
        ("max_tokens", "1.000", "max_tokens is '1.000', which can be read two ways"),
        ("max_tokens", "1.5", "max_tokens is 1.5,"),
        ("top_p", "nan", "top_p is nan"),
        ("ignore_eos", "perhaps", "ignore_eos is 'perhaps'"),
    ],
)
def test_a_setting_is_taken_if_it_has_one_meaning(tmp_path, key, cell, expected):
    rows = rows_of(tmp_path, "in.csv", f"prompt;{key}\na;{cell}")
    rows += rows_of(tmp_path, "in.jsonl", json.dumps({"prompt": "a", key: cell}))
    for row in rows:
        try:
            assert list(read_sampling(row.sampling).values()) == [expected]
        except InputError as error:
            assert str(error).startswith(expected)


def test_a_stop_cell_may_be_a_list(tmp_path):
    rows = rows_of(tmp_path, "in.csv", 'prompt,stop\na,"[""x"",""y""]"\nb,[1]')
    assert [row.sampling["stop"] for row in rows] == [["x", "y"], "[1]"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.csv", "Export of May\nTicket Text;temperature;n\n{a} 007;1.50;2"),
        ("in.txt", "ticket text\ttemperature\n{a} 007\t1.50"),
        ("in.jsonl", '{"ticket_text": "{a} 007", "Temperature": "1.50", "body": {}}'),
    ],
)
@pytest.mark.parametrize("example", ['{"a": {"b": 1}}', '{{"a": {{"b": 1}}}}'])
def test_a_template_takes_columns_as_they_are(tmp_path, name, text, example):
    [row] = rows_of(tmp_path, name, text, template="{ticket text} at {temperature}: " + example)
    assert (row.prompt, row.sampling) == ('{a} 007 at 1.50: {"a": {"b": 1}}', {})
