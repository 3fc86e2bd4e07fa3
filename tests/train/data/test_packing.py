from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, LlamaConfig

from outsize.checkpoint.source import CheckpointSource
from outsize.errors import InputError
from outsize.inference.tokenizer.tokenizer import Tokenizer
from tests.train.data.reading import END, chat, decoded, epoch, ids, learned, write_lines

TURN = "{% for m in messages %}<user>{{ m.role }}\n"
PROMPT = "{% endfor %}{% if add_generation_prompt %}<user>assistant\n{% endif %}"
PLAIN = TURN + "{{ m.content | trim }}{{ m.tool_calls or '' }}<end>;" + PROMPT
MARKED = (
    TURN
    + "{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<end>{% endgeneration %}"
    "{% else %}{{ m.content | trim }}<end>{% endif %};" + PROMPT
)
FORGETFUL = (
    TURN + "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<end>;" + PROMPT
)


@pytest.mark.parametrize(
    "turns",
    [
        ("Hi", " Hello ", "Hello", "Hello"),
        ("assistant", "", "x", "空 🙂"),
        ("空" * 2035, "b" * 3000),
    ],
)
def test_the_loss_is_where_transformers_marks_it(tokenizer_with, tokenizer_folder, turns):
    expected = AutoTokenizer.from_pretrained(tokenizer_folder).apply_chat_template(
        chat(*turns), chat_template=MARKED, return_dict=True, return_assistant_tokens_mask=True
    )
    for template in (PLAIN, MARKED):
        pairs = list(tokenizer_with(template).encode_conversation(chat(*turns)))
        assert [token for token, _ in pairs] == expected["input_ids"]
        assert [has_loss for _, has_loss in pairs] == expected["assistant_masks"]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (FORGETFUL, chat("a", "hm</think>b", "c", "so</think>d"), b"b<end>so</think>d<end>"),
        (
            PLAIN,
            [*chat("a"), {"role": "assistant", "content": "", "tool_calls": "f(1)"}],
            b"f(1)<end>",
        ),
        (TURN + "{{ m.content }}" + PROMPT, chat("a", "b"), b"b<end>"),
    ],
    ids=["rewrites earlier turns", "calls a tool", "has no end token"],
)
def test_other_templates(tokenizer_with, template, messages, expected):
    pairs = tokenizer_with(template).encode_conversation(messages)
    assert decoded(token for token, has_loss in pairs if has_loss) == expected


@pytest.mark.hub
def test_a_published_template():
    folder = Path(
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"])
    )
    plain = AutoTokenizer.from_pretrained(folder)
    messages = chat("Why? " * 900, "So it is. " * 500, "Oh", "Yes.")
    tokenizer = Tokenizer(
        CheckpointSource("smol", folder), LlamaConfig(), own=False, random_weights=False
    )
    pairs = list(tokenizer.encode_conversation(messages))
    assert [token for token, _ in pairs] == plain.apply_chat_template(messages)["input_ids"]
    said = plain.decode([token for token, has_loss in pairs if has_loss])
    assert said == "So it is. " * 500 + "<|im_end|>Yes.<|im_end|>"


def test_conversations_stay_whole_and_rows_are_padded(dataset_of, tmp_path):
    path = write_lines(
        tmp_path / "a.jsonl", [{"messages": chat("q", letter * 3)} for letter in "abc"]
    )
    rows = sorted(epoch(dataset_of(path, seq_len=16)), key=lambda row: row.input_ids.tolist())
    assert [decoded(row) for row in ids(rows)] == [
        b"<user>q<end>aaa<end><user>q<end>bbb<end>" + b"<end>" * 2,
        b"<user>q<end>ccc<end>" + b"<end>" * 9,
    ]
    assert (rows[0].labels >= 0).tolist() == ([False] * 3 + [True] * 4) * 2 + [False] * 2
    assert rows[1].labels.tolist()[6:] == [END] + [-100] * 9


def test_a_long_conversation_gives_no_row_without_a_loss(dataset_of, warnings, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": chat("q" * 40, "abcdefghij")}])
    assert sorted(learned(epoch(dataset_of(path, seq_len=8)))) == [b"abcdef", b"ghij<end>"]
    assert len(warnings) == 1
    assert "longer than a row of 8" in warnings[0]


def test_a_token_left_over_is_still_predicted(dataset_of, tmp_path):
    (tmp_path / "a.txt").write_text("abcd")
    rows = epoch(dataset_of(tmp_path, seq_len=4))
    assert sorted(decoded(row.labels[1:].tolist()) for row in rows) == [b"<end>", b"bcd"]


def test_a_template_that_refuses_or_is_missing(dataset_of, tokenizer_with, warnings, tmp_path):
    path = write_lines(
        tmp_path / "a.jsonl", [{"messages": chat("a", "b", "c")}, {"messages": chat("a", "d")}]
    )
    strict = tokenizer_with(
        "{% if messages[-1].content == 'c' %}{{ raise_exception('Too many') }}{% endif %}" + PLAIN
    )
    assert learned(epoch(dataset_of(path, tokenizer=strict))) == [b"d<end>"]
    assert "line 1 of" in warnings[0]
    assert "Too many" in warnings[0]
    with pytest.raises(InputError, match="no chat template"):
        dataset_of(path, tokenizer=tokenizer_with("")).rows()
