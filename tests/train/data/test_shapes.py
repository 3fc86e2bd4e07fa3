"""The shapes of dataset, against transformers' own rendering and masks."""

import csv
import json

import pytest
from transformers import AutoTokenizer

from outsize.errors import InputError
from outsize.train.data.columns import parse_fields
from tests.train.data.reading import chat, decoded, epoch, learned, write_lines

HEADER = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<user>{{ m.role }}\n"
BODY = (
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<end>{{ '\n' }}"
)
FOOTER = "{% endfor %}{% if add_generation_prompt %}<user>assistant\n{% endif %}{{ postscript }}"
PLAIN = HEADER + BODY + FOOTER
MARKED = (
    f"{HEADER}{{% if m.role == 'assistant' and m.weight != 0 %}}"
    f"{{% generation %}}{BODY}{{% endgeneration %}}{{% else %}}{BODY}{{% endif %}}{FOOTER}"
)

SYSTEM = {"role": "system", "content": "Be brief."}
FUNCTION = {"name": "weather", "description": "Looks out.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
CALL_AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
FIRST_UNLEARNED = [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}, *chat("c", "d")]
REASONED = [*chat("a"), {"role": "assistant", "content": "b", "reasoning_content": "hm"}]


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def with_call(call):
    calls = [{"type": "function", "function": call}]
    return [
        *chat("a"),
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": "b"},
    ]


SHAREGPT_CALL = sharegpt(
    ("human", "a"), ("function_call", json.dumps(CALL)), ("observation", "rain"), ("gpt", "b")
)
CASES = {
    "alpaca": ({"instruction": "a", "input": "", "output": "b", "text": "a b"}, chat("a", "b")),
    "alpaca input": ({"instruction": "a", "input": "x", "output": 4}, chat("a\nx", "4")),
    "alpaca history": (
        {"system": "Be brief.", "history": [["a", "b"]], "instruction": "c", "output": "d"},
        [SYSTEM, *chat("a", "b", "c", "d")],
    ),
    "dolly": ({"instruction": "a", "context": "x", "response": "b"}, chat("a\nx", "b")),
    "sharegpt": (
        {"conversations": sharegpt(("system", "Be brief."), ("human", "a"), ("gpt", "b"))},
        [SYSTEM, *chat("a", "b")],
    ),
    "mixed roles": (
        {"messages": [*chat("a"), {"role": "GPT", "content": "b"}, *chat("c", "d")]},
        chat("a", "b", "c", "d"),
    ),
    "prompt messages": (
        {"prompt": chat("a", "b", "c"), "completion": [{"role": "assistant", "content": "d"}]},
        FIRST_UNLEARNED,
    ),
    "weight": ({"messages": FIRST_UNLEARNED}, FIRST_UNLEARNED),
    "train flag": (
        {"messages": [*chat("a"), {"from": "gpt", "value": "b", "train": False}, *chat("c", "d")]},
        FIRST_UNLEARNED,
    ),
    "reasoning": ({"messages": REASONED}, REASONED),
    "reasoning column": ({"question": "a", "reasoning": "hm", "answer": "b"}, REASONED),
    "openai call": ({"messages": with_call(CALL_AS_TEXT), "tools": TOOLS}, with_call(CALL)),
    "sharegpt call": (
        {"conversations": SHAREGPT_CALL, "tools": json.dumps([FUNCTION])},
        with_call(CALL),
    ),
    "template options": (
        {"messages": chat("a", "b"), "chat_template_kwargs": {"postscript": "PS"}},
        chat("a", "b"),
    ),
}


@pytest.fixture
def example_of(dataset_of, tmp_path):
    def make(record, **keywords):
        dataset = dataset_of(write_lines(tmp_path / "a.jsonl", [record]), seq_len=999, **keywords)
        survey = dataset.survey(1)
        survey.require_usable()
        return survey.examples[0]

    return make


def marked_text(tokens):
    """Return the text of the tokens with no loss, and that of the others."""
    return decoded(~tokens), decoded(tokens)


NO_LONE_RESULT = (
    "{% for m in messages if m.role == 'tool' and not messages[1].tool_calls %}"
    "{{ raise_exception('A result needs a call') }}{% endfor %}"
)


@pytest.mark.parametrize(
    "template", [PLAIN, MARKED, NO_LONE_RESULT + PLAIN], ids=["plain", "marked", "strict"]
)
def test_tokens_and_masks_equal_transformers(
    example_of, tokenizer_with, tokenizer_folder, warnings, template
):
    reference = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer = tokenizer_with(template)
    for name, (record, messages) in CASES.items():
        expected = reference.apply_chat_template(
            messages,
            tools=TOOLS if "tools" in record else None,
            chat_template=MARKED,
            return_assistant_tokens_mask=True,
            **record.get("chat_template_kwargs", {}),
        )
        pairs = zip(expected["input_ids"], expected["assistant_masks"], strict=True)
        tokens = [token if has_loss else ~token for token, has_loss in pairs]
        assert example_of(record, tokenizer=tokenizer).tokens.tolist() == tokens, name
    assert not warnings


def test_a_generation_block_decides_what_follows_the_end_token(example_of, tokenizer_with):
    template = MARKED.replace("{{ '\n' }}{% endgeneration %}", "{% endgeneration %}{{ '\n' }}")
    example = example_of({"messages": chat("a", "b")}, tokenizer=tokenizer_with(template))
    assert decoded(example.tokens) == b"b<end>"
    first_version = example_of(
        {"messages": chat("a", "b")}, tokenizer=tokenizer_with(PLAIN), version=1
    )
    assert decoded(first_version.tokens) == b"b<end>"


def test_a_prompt_and_completion_as_text_take_no_template(example_of, warnings):
    record = {"prompt": "The sky is", "completion": " blue."}
    assert marked_text(example_of(record).tokens) == (b"The sky is", b" blue.<end>")
    assert "--fields instruction=prompt" in warnings[0]
    templated = example_of(record, fields={"instruction": "prompt"})
    assert marked_text(templated.tokens) == (b"<user>The sky is<end>", b" blue.<end>")


def test_what_a_template_lacks_is_written_out_or_reported(example_of, tokenizer_with, warnings):
    unlearned, said = marked_text(example_of(CASES["openai call"][0]).tokens)
    assert json.dumps(CALL).encode() in said
    assert b"Looks out." in unlearned
    assert b"rain" in unlearned
    assert not warnings
    example_of({"messages": REASONED})
    assert "leaves out reasoning" in warnings[0]
    some_calls = "in m.tool_calls if call.function.name != 'weather'"
    forgetful = tokenizer_with(PLAIN.replace("in m.tool_calls", some_calls))
    with pytest.raises(InputError, match="leaves out its call of weather"):
        example_of(CASES["openai call"][0], tokenizer=forgetful)


@pytest.mark.usefixtures("small_bundles")
def test_every_shape_and_format_gives_the_same_rows(dataset_of, tmp_path):
    arrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    pairs = [(f'Is "{n}", é?\nSay.', "Yes. " * (1 + n % 40)) for n in range(120)]
    alpaca = [{"instruction": q, "input": "", "output": a} for q, a in pairs]
    shared = [{"conversations": sharegpt(("human", q), ("gpt", a))} for q, a in pairs]
    write_lines(tmp_path / "messages.jsonl", [{"messages": chat(*pair)} for pair in pairs])
    (tmp_path / "alpaca.json").write_text(json.dumps(alpaca, indent=1))
    (tmp_path / "wrapped.json").write_text(json.dumps({"v": 1, "data": shared, "by": "me"}))
    parquet.write_table(arrow.Table.from_pylist(shared), tmp_path / "a.parquet", row_group_size=9)
    with (tmp_path / "excel.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([("Our Question", "Reply"), *pairs])
    with (tmp_path / "json-cells.csv").open("w", newline="") as file:
        cells = [(json.dumps(chat(q)), json.dumps(chat(q, a)[1:])) for q, a in pairs]
        csv.writer(file).writerows([("prompt", "completion"), *cells])

    def rows_of(path):
        fields = "instruction=Our Question, output=reply" if path.name == "excel.csv" else None
        dataset = dataset_of(path, seq_len=256, validation=0.1, fields=parse_fields(fields))
        rows = [*epoch(dataset), *dataset.validation_rows(99)]
        return [(row.input_ids.tolist(), row.labels.tolist()) for row in rows]

    expected = rows_of(tmp_path / "messages.jsonl")
    assert len(expected) > 50
    for path in tmp_path.iterdir():
        assert rows_of(path) == expected, path.name


ANSWERS = {"chosen": chat("a", "b", "c", "yes")[3:], "rejected": chat("a", "b", "c", "no")[3:]}
WHOLE = {name: chat("a", "b", "c") + answer for name, answer in ANSWERS.items()}
CHAT_PROMPT = b"<user>a<end>b<end><user>c<end>"


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": chat("a", "b", "c"), **ANSWERS}, CHAT_PROMPT),
        (WHOLE, CHAT_PROMPT),
        ({"prompt": "c", "messages": WHOLE["chosen"], **WHOLE}, CHAT_PROMPT),
        ({"prompt": "c", **ANSWERS}, b"<user>c<end>"),
        ({"instruction": "c", "chosen": "yes", "rejected": "no"}, b"<user>c<end>"),
        (
            {
                "conversations": sharegpt(("human", "a"), ("gpt", "b"), ("human", "c")),
                "chosen": {"from": "gpt", "value": "yes"},
                "rejected": {"from": "gpt", "value": "no"},
            },
            CHAT_PROMPT,
        ),
        ({"prompt": "Well:", "chosen": "yes", "rejected": "no"}, b"Well:"),
        ({"chosen": "Well:yes", "rejected": "Well:no"}, b"Well:"),
    ],
)
def test_preference_pairs(example_of, record, prompt):
    example = example_of(record, takes_pairs=True)
    assert marked_text(example.tokens) == (prompt, b"yes<end>")
    assert marked_text(example.rejected_tokens) == (prompt, b"no<end>")


def test_a_long_pair_is_cut_or_skipped_and_counted(dataset_of, warnings, tmp_path):
    records = [
        {"instruction": "q", "chosen": "a" * 9, "rejected": "b"},
        {"instruction": "q" * 9, "chosen": "a", "rejected": "b"},
    ]
    dataset = dataset_of(write_lines(tmp_path / "a.jsonl", records), seq_len=8, takes_pairs=True)
    total = dataset.survey().total
    assert (total.num_kept, total.num_cut, total.num_skipped) == (1, 1, 1)
    assert learned(epoch(dataset)) == [b"aaaaab<end>"]
    assert "lose the ends" in warnings[0]
    assert "Raise --seq-len" in warnings[1]


@pytest.mark.parametrize(
    ("record", "keywords", "cause"),
    [
        ([{"role": "robot", "content": "a"}, *chat("a", "b")], {}, "has the role 'robot'"),
        ([*chat("a"), {"role": "assistant", "content": "b", "weight": 0.5}], {}, "must be 0 or 1"),
        (FIRST_UNLEARNED[:2], {}, "no message with a weight of 1"),
        (with_call(CALL | {"arguments": "{oops"}), {}, "not a JSON object"),
        (chat("a", " "), {}, "answer is empty"),
        ({"instruction": "a", "output": ""}, {}, "output is empty"),
        ({"prompt": "a", "completion": "b", "label": False}, {}, "marks a bad answer"),
        ({"messages": chat("a", "b"), "images": ["a.png"]}, {}, "images"),
        ({"q": "a", "a": "b"}, {}, "fields are: q, a.*--fields"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {}, "Add --objective dpo"),
        (chat("a", "b"), {"takes_pairs": True}, "needs the fields chosen and rejected"),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, {"takes_pairs": True}, "are the same"),
    ],
)
def test_a_record_that_would_teach_the_wrong_thing_is_refused(example_of, record, keywords, cause):
    with pytest.raises(InputError, match=f"line 1 of .*{cause}"):
        example_of(record, **keywords)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("prompt", "takes pairs"), ("q=prompt", "'q' before an ="), ("text=a,text=b", "twice")],
)
def test_bad_fields(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_fields(text)
