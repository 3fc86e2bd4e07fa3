"""What the server's benchmarks send it."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import httpx2

from benchmarks.measure import WORDS

_SCHEMA = {"type": "object", "properties": {"place": {"type": "string"}}, "required": ["place"]}
_BAD_BODIES = (
    b"{",
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": [99999999]}',
    b'{"prompt": [' + b"[]," * 170_000 + b"[]]}",
    json.dumps({"prompt": "river " * 80_000}).encode(),
    json.dumps({"prompt": "a", "n": 1000}).encode(),
    b" " * 3_000_000,
)


def _client(url: str) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        base_url=url, timeout=None, limits=httpx2.Limits(max_connections=None)
    )


async def rate(url: str, prompts: Sequence[list[int]], new_tokens: int) -> float:
    """New tokens a second, from the first request to the last answer. Each prompt has a client, which streams."""
    fields = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    async with _client(url) as http:
        start = time.perf_counter()
        responses = await asyncio.gather(
            *(http.post("/v1/completions", json=fields | {"prompt": p}) for p in prompts)
        )
        seconds = time.perf_counter() - start
    lasts = [json.loads(response.text.split("data: ")[-2]) for response in responses]
    return sum(last["usage"]["completion_tokens"] for last in lasts) / seconds


def _any_request(chance: random.Random) -> tuple[str, dict]:
    text = " ".join(chance.choices(WORDS, k=chance.choices([5, 40, 300, 1700], [50, 40, 9, 1])[0]))
    usual = {"max_tokens": chance.choice([4, 16, 64]), "temperature": chance.choice([0, 1])}
    chat = usual | {
        "messages": [{"role": "user", "content": text}],
        "stream": chance.random() < 0.5,
    }
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": _SCHEMA}}
    return chance.choice(
        [
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"logprobs": True, "top_logprobs": 20, "n": 2}),
            ("/v1/chat/completions", chat | {"response_format": schema}),
            ("/v1/completions", usual | {"prompt": text, "echo": True, "logprobs": 5}),
            (
                "/completions",
                usual
                | {"prompt": text, "top_p": 0.9, "lambda_decay": 0.9, "alpha_presence_src": 0.5},
            ),
        ]
    )


async def crowd(url: str, count: int, seconds: float) -> Counter[str]:
    """A fifth of the requests are bad, and a quarter are given up within 20 s. Those still open at the end are too."""
    outcomes = Counter[str]()

    async def keep_asking(chance: random.Random) -> None:
        while True:
            route, body = _any_request(chance)
            content = chance.choice(_BAD_BODIES) if chance.random() < 0.2 else json.dumps(body)
            try:
                async with asyncio.timeout(
                    chance.uniform(0, 20) if chance.random() < 0.25 else None
                ):
                    response = await http.post(
                        route if isinstance(content, str) else "/v1/completions", content=content
                    )
                has_failed = response.status_code == 200 and 'data: {"error"' in response.text
                outcomes["error in a stream" if has_failed else str(response.status_code)] += 1
            except TimeoutError:
                outcomes["given up"] += 1
            except httpx2.HTTPError as error:
                outcomes[f"error {type(error).__name__}"] += 1

    async with _client(url) as http:
        tasks = [asyncio.create_task(keep_asking(random.Random(number))) for number in range(count)]
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return outcomes


def write_task(folder: Path) -> Path:
    """For lm-evaluation-harness, under the name `local`."""
    capitals = {
        "France": "Paris",
        "Japan": "Tokyo",
        "Kenya": "Nairobi",
        "Peru": "Lima",
        "Iceland": "Reykjavík",
    }
    rows = [
        {
            "text": f"{lead}The capital of {country} is",
            "choices": list(capitals.values()),
            "label": label,
        }
        for lead in ("", "Question: where is the seat of government?\nAnswer: ")
        for label, country in enumerate(capitals)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "local.yaml").write_text(json.dumps(task))
    return folder
