"""OpenAI's API through its own client, against plain transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch
from transformers import AutoTokenizer

import outsize

MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
PROMPT = list(range(40, 75))

pytestmark = pytest.mark.filterwarnings(
    "ignore:deprecated"
)  # the client says so of /v1/completions


def chat(server, **fields):
    return server.client.chat.completions.create(
        **{"model": "any", "messages": MESSAGES, "max_tokens": 24} | fields
    )


def complete(server, **fields):
    return server.client.completions.create(**{"model": "any", "prompt": PROMPT} | fields)


@pytest.fixture(scope="module")
def tokenizer(llama):
    return AutoTokenizer.from_pretrained(llama)


@torch.no_grad()
def greedy(model, token_ids, count, adjust=lambda logits, new: logits):
    new = []
    while len(new) < count and 257 not in new:
        new.append(int(adjust(model(torch.tensor([token_ids + new])).logits[0, -1], new).argmax()))
    return new


def test_a_greedy_answer_is_that_of_run_streamed_or_not(server, llama):
    with outsize.load(llama) as model:
        expected = model.generate(MESSAGES, max_new_tokens=24)
    whole = chat(server, top_p=1, user="someone", store=False, metadata={"a": "b"})
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True})
    assert (
        whole.choices[0].message.content
        == "".join(c.choices[0].delta.content or "" for c in chunks)
        == expected.text
    )
    assert (
        whole.choices[0].finish_reason
        == chunks[-1].choices[0].finish_reason
        == expected.finish_reason
    )
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (
            expected.prompt_tokens,
            len(expected.token_ids),
        )
    assert [model.id for model in server.client.models.list()] == [str(llama)]


def test_echo_gives_the_models_logprobs_for_a_list_of_prompts(server, plain_llama, tokenizer):
    prompts = [PROMPT, tokenizer.encode("Hello there, " * 30)]
    response = complete(server, prompt=prompts, echo=True, logprobs=2, max_tokens=1)
    for prompt, choice in zip(prompts, response.choices, strict=True):
        expected = plain_llama(torch.tensor([prompt])).logits[0].log_softmax(-1).detach()
        found = choice.logprobs
        targets = torch.tensor([*prompt[1:], int(expected[-1].argmax())])
        assert found.token_logprobs[0] is None and choice.text.startswith(tokenizer.decode(prompt))
        assert found.token_logprobs[1:] == pytest.approx(
            expected.gather(1, targets[:, None])[:, 0].tolist(), abs=1e-4
        )
        assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(
            expected.amax(1).tolist(), abs=1e-4
        )
        assert found.text_offset == list(range(len(prompt) + 1))
    scored = complete(server, echo=True, logprobs=0, max_tokens=0).choices[0]
    assert scored.logprobs.token_logprobs[1:] == pytest.approx(
        response.choices[0].logprobs.token_logprobs[1:-1], abs=1e-4
    )


def test_streamed_logprobs_are_the_whole_ones(server):
    fields = {"logprobs": True, "top_logprobs": 3}
    whole = chat(server, **fields).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in chat(server, stream=True, **fields)]
    streamed = [entry for logprobs in chunks if logprobs for entry in logprobs.content]
    assert [e.logprob for e in streamed] == pytest.approx(
        [e.top_logprobs[0].logprob for e in whole], abs=1e-4
    )
    texts = [chunk.choices[0] for chunk in complete(server, stream=True, echo=True, logprobs=1)]
    plain = complete(server, echo=True, logprobs=1).choices[0]
    assert "".join(c.text for c in texts) == plain.text
    assert [token for c in texts for token in c.logprobs.tokens] == plain.logprobs.tokens


def test_penalties_and_biases_follow_openais_formula(server, plain_llama, tokenizer):
    biases = dict.fromkeys(range(64, 70), 5.0)

    def adjust(logits, new):
        counts = torch.bincount(torch.tensor(new, dtype=torch.long), minlength=len(logits))
        return (
            logits
            - 0.4 * counts
            - 0.7 * (counts > 0)
            + torch.tensor([biases.get(n, 0) for n in range(len(logits))])
        )

    found = complete(
        server, max_tokens=30, presence_penalty=0.7, frequency_penalty=0.4, logit_bias=biases
    )
    assert found.choices[0].text == tokenizer.decode(
        greedy(plain_llama, PROMPT, 30, adjust), skip_special_tokens=True
    )
    assert (
        found.choices[0].text != complete(server, max_tokens=30, logit_bias=biases).choices[0].text
    )
    stop = found.choices[0].text[4:6]
    cut = complete(
        server,
        max_tokens=30,
        presence_penalty=0.7,
        frequency_penalty=0.4,
        logit_bias=biases,
        stop=stop,
    )
    assert (cut.choices[0].text, cut.choices[0].finish_reason) == (
        found.choices[0].text.partition(stop)[0],
        "stop",
    )


def test_seeded_choices_differ_and_repeat_beside_other_clients(server):
    with ThreadPoolExecutor(6) as pool:
        responses = list(
            pool.map(lambda seed: chat(server, n=3, temperature=1, seed=seed), [7, 8, 7, 9, 10, 7])
        )
    texts = [tuple(choice.message.content for choice in response.choices) for response in responses]
    assert texts[0] == texts[2] == texts[5] != texts[1] and len(set(texts[0])) == 3


class Weather(pydantic.BaseModel):
    sky: Literal["clear", "grey"]
    rain: bool


def test_a_schema_is_kept_to(server):
    fields = {"model": "any", "messages": MESSAGES, "temperature": 1, "seed": 1, "max_tokens": 200}
    assert isinstance(
        server.client.chat.completions.parse(response_format=Weather, **fields)
        .choices[0]
        .message.parsed,
        Weather,
    )


def test_tool_calls_streamed_or_not(server):
    fields = {
        "tools": [openai.pydantic_function_tool(Weather)],
        "tool_choice": "required",
        "max_tokens": 300,
    }
    whole = chat(server, parallel_tool_calls=False, **fields).choices[0]
    with server.client.chat.completions.stream(
        model="any", messages=MESSAGES, parallel_tool_calls=False, **fields
    ) as stream:
        streamed = stream.get_final_completion().choices[0]
    [call], [same] = whole.message.tool_calls, streamed.message.tool_calls
    assert (whole.finish_reason, streamed.finish_reason, call.function.name) == (
        "tool_calls",
        "tool_calls",
        "Weather",
    )
    assert Weather(**json.loads(call.function.arguments)) == same.function.parsed_arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "Done."}
    assert chat(
        server, messages=[*MESSAGES, whole.message, result], tools=fields["tools"]
    ).usage.completion_tokens


def test_interleaved_chats_compute_no_earlier_turn_again(server):
    chats = [[{"role": "user", "content": word * 40}] for word in ("one ", "two ", "three ")]
    earlier = [
        chat(server, messages=messages, max_tokens=2).usage.prompt_tokens for messages in chats
    ]
    for messages, num_tokens in zip(chats, earlier, strict=True):
        later = [*messages, {"role": "assistant", "content": "Yes."}, *MESSAGES]
        assert chat(server, messages=later).usage.prompt_tokens_details.cached_tokens >= num_tokens


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("completions", "{", "body"),
        ("completions", "[]", "body"),
        ("completions", "[" * 100_000, "body"),
        ("completions", {}, "prompt"),
        ("completions", {"prompt": ""}, "prompt"),
        ("completions", {"prompt": "\ud800"}, "prompt"),
        ("completions", {"prompt": [1, 260]}, "prompt"),
        ("completions", {"prompt": [1, 2.5]}, "prompt"),
        ("completions", {"prompt": "a" * 3000}, "prompt"),
        ("completions", {"prompt": ["a"] * 129}, "prompt"),
        ("completions", {"prompt": ["a"] * 128, "n": 3}, "n"),
        ("completions", {"prompt": "a", "max_tokens": 2048}, "max_tokens"),
        (
            "completions",
            {"prompt": ["a"] * 8, "n": 32, "max_tokens": 2000, "logprobs": 20},
            "max_tokens",
        ),
        ("completions", {"prompt": "a", "temperature": float("nan")}, "temperature"),
        ("completions", {"prompt": "a", "n": "2"}, "n"),
        ("completions", {"prompt": "a", "stop": list("abcdefghijklmnopq")}, "stop"),
        ("completions", {"prompt": "a", "logit_bias": {"260": 1}}, "logit_bias"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("completions", {"prompt": "a", "best_of": 2}, "best_of"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": MESSAGES, "n": 33}, "n"),
        ("chat/completions", {"messages": MESSAGES, "modalities": ["audio"]}, "modalities"),
        ("chat/completions", {"messages": MESSAGES, "tool_choice": 3}, "tool_choice"),
        (
            "chat/completions",
            {"messages": MESSAGES, "response_format": {"type": "xml"}},
            "response_format.type",
        ),
    ],
    ids=lambda value: str(value)[:40].encode("ascii", "replace").decode(),
)
def test_bad_input_names_its_field(server, route, body, field):
    response = server.http.post(
        f"/v1/{route}", content=body if isinstance(body, str) else json.dumps(body)
    )
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (
        400,
        field,
        "invalid_request_error",
    )
    assert error["message"].startswith(f"{field}: ")


def test_max_tokens_is_cut_to_the_context(server):
    messages = [{"role": "user", "content": "a" * 2030}]
    answer = chat(server, messages=messages, max_tokens=65535, extra_body={"ignore_eos": True})
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (2048, "length")


def test_a_large_body_is_refused_whether_or_not_it_states_its_length(server):
    for content in (b" " * 600_000, iter([b" " * 100_000] * 6)):
        assert server.http.post("/v1/completions", content=content).status_code == 413


def test_the_key_guards_every_route_but_health_and_the_page(server):
    wrong = {"Authorization": "Bearer open"}
    for path in (
        "/markdown",
        "/status",
        "/metrics",
        "/v1/models",
        "/completions",
        "/v1/completions",
        "/nothing",
    ):
        assert server.http.get(path, headers=wrong).status_code == 401
    assert server.http.get("/health", headers=wrong).json() == {"status": "ready"}
    assert server.http.get("/status", auth=("anyone", server.key)).status_code == 200
    assert (
        server.http.post("/completions", headers={"Sec-Fetch-Site": "cross-site"}).status_code
        == 403
    )
    assert server.http.get("/nothing").json()["error"]["message"] == "There is no GET /nothing."
