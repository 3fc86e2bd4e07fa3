"""The clients that the server's benchmarks run."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx2

from benchmarks.measure import WORDS

_SCHEMA = {"type": "object", "properties": {"place": {"type": "string"}}, "required": ["place"]}
_TOOL = {"name": "visit", "input_schema": _SCHEMA}
_STREAM_FAILURES = ('data: {"error"', "event: error\n", "event: response.failed\n")
_PROMPT_LENGTH_WEIGHTS = {5: 50, 40: 40, 300: 9, 1700: 1}
_BAD_SHARE = 0.2
_IMPATIENT_SHARE = 0.25
_MAX_PATIENCE_SECONDS = 20
_BAD_BODIES = (
    b"{",
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": [99999999]}',
    b'{"prompt": [' + b"[]," * 170_000 + b"[]]}",
    json.dumps({"prompt": "river " * 80_000}).encode(),
    json.dumps({"prompt": "a", "n": 1000}).encode(),
    b" " * 3_000_000,
)
_CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Iceland": "Reykjavík",
}


def _open_client(url: str) -> httpx2.AsyncClient:
    no_limits = httpx2.Limits(max_connections=None)
    return httpx2.AsyncClient(base_url=url, timeout=None, limits=no_limits)


async def tokens_per_second(url: str, prompts: Sequence[list[int]], new_tokens: int) -> float:
    """Stream all the prompts at once. Return the rate from the first request to the last answer."""
    fields = {
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    bodies = [fields | {"prompt": prompt} for prompt in prompts]
    async with _open_client(url) as http:
        started_at = time.perf_counter()
        requests = [http.post("/v1/completions", json=body) for body in bodies]
        responses = await asyncio.gather(*requests)
        seconds = time.perf_counter() - started_at
    return sum(_completion_tokens(response) for response in responses) / seconds


def _completion_tokens(stream: httpx2.Response) -> int:
    *_, usage_event, _done = stream.text.split("data: ")
    return json.loads(usage_event)["usage"]["completion_tokens"]


async def run_crowd(url: str, num_clients: int, seconds: float) -> Counter[str]:
    """Have clients send one random request after another, and count how those end.

    Some requests are bad, and some are given up early. Those still open at the end are too.
    """
    outcomes = Counter[str]()

    async def keep_asking(http: httpx2.AsyncClient, rng: random.Random) -> None:
        while True:
            outcome = await _ask_once(http, rng)
            outcomes[outcome] += 1

    async with _open_client(url) as http:
        rngs = [random.Random(seed) for seed in range(num_clients)]
        tasks = [asyncio.create_task(keep_asking(http, rng)) for rng in rngs]
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return outcomes


async def _ask_once(http: httpx2.AsyncClient, rng: random.Random) -> str:
    """Send a random request, and return its status or whatever else ended it."""
    route, body = _random_request(rng)
    content = json.dumps(body).encode()
    if rng.random() < _BAD_SHARE:
        route = "/v1/completions"
        content = rng.choice(_BAD_BODIES)
    patience_seconds = None
    if rng.random() < _IMPATIENT_SHARE:
        patience_seconds = rng.uniform(0, _MAX_PATIENCE_SECONDS)

    try:
        async with asyncio.timeout(patience_seconds):
            response = await http.post(route, content=content)
    except TimeoutError:
        return "given up"
    except httpx2.HTTPError as error:
        return f"error {type(error).__name__}"
    if response.status_code == 200 and any(mark in response.text for mark in _STREAM_FAILURES):
        return "error in a stream"
    return str(response.status_code)


def _random_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    """Return the route and the body of a good request, of any API and any length."""
    lengths = list(_PROMPT_LENGTH_WEIGHTS)
    [num_words] = rng.choices(lengths, weights=list(_PROMPT_LENGTH_WEIGHTS.values()))
    text = " ".join(rng.choices(WORDS, k=num_words))
    common = {"max_tokens": rng.choice([4, 16, 64]), "temperature": rng.choice([0, 1])}
    chat = common | {"messages": [{"role": "user", "content": text}], "stream": rng.random() < 0.5}
    completion = common | {"prompt": text}
    response = {"input": text, "stream": chat["stream"], "temperature": chat["temperature"]}
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": _SCHEMA}}
    factual_nucleus = {"top_p": 0.9, "lambda_decay": 0.9, "alpha_presence_src": 0.5}
    requests = [
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions", chat | {"logprobs": True, "top_logprobs": 20, "n": 2}),
        ("/v1/chat/completions", chat | {"response_format": schema}),
        ("/v1/messages", chat | {"tools": [_TOOL], "system": "Be brief."}),
        ("/v1/messages/count_tokens", chat),
        ("/v1/responses", response | {"tools": [_TOOL], "max_output_tokens": chat["max_tokens"]}),
        ("/v1/completions", completion | {"echo": True, "logprobs": 5}),
        ("/completions", completion | factual_nucleus),
    ]
    return rng.choice(requests)


def write_harness_task(folder: Path) -> None:
    """Write a multiple-choice task for lm-evaluation-harness, under the name `local`."""
    lines = []
    for lead in ("", "Question: where is the seat of government?\nAnswer: "):
        for label, country in enumerate(_CAPITALS):
            text = f"{lead}The capital of {country} is"
            row = {"text": text, "choices": list(_CAPITALS.values()), "label": label}
            lines.append(json.dumps(row))
    rows_path = folder / "rows.jsonl"
    rows_path.write_text("\n".join(lines))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows_path)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "local.yaml").write_text(json.dumps(task))
