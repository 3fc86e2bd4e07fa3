"""ParlAI's three kinds of request, against a plain loop over the original model."""

import json
import signal
import subprocess
import sys
import time
from collections import Counter

import httpx2
import psutil
import pytest
import torch
from transformers import AutoTokenizer

from outsize.cli.main import app
from outsize.inference.factual_nucleus import FactualNucleus
from tests.support import metaseq

PARLAI = {
    "prompt": "the river\r\nran past",
    "min_tokens": 1,
    "max_tokens": 10,
    "best_of": 1,
    "top_p": -1,
    "stop": "\n",
    "temperature": 1.0,
    "echo": False,
    "lambda_decay": -1,
    "omega_bound": 0.3,
    "alpha_presence": 0,
    "alpha_frequency": 0,
    "alpha_presence_src": 0,
    "alpha_frequency_src": 0,
    "alpha_src_penalty_end_idx": -1,
}
PENALTIES = {
    "alpha_presence": 0.5,
    "alpha_frequency": 0.5,
    "alpha_presence_src": 0.5,
    "alpha_frequency_src": 0.54,
}
DIALOGUE = (
    PARLAI | PENALTIES | {"top_p": 0.9, "lambda_decay": 0.9, "min_tokens": 20, "max_tokens": 40}
)
SCORING = PARLAI | {"max_tokens": 0, "echo": True, "stop": None}
PAD, EOS = 1, 2


class Original:
    def __init__(self, folder):
        self.model = metaseq.tiny_opt()
        self.path = metaseq.write(self.model, folder / "parts", parts=2)
        app(["convert", str(self.path), "--out", str(folder / "converted")], standalone_mode=False)
        self.tokenizer = AutoTokenizer.from_pretrained(folder / "converted")

    def encode(self, text):
        return self.tokenizer.encode(text.replace("\r\n", "\n"), add_special_tokens=False)

    @torch.no_grad()
    def logprobs(self, token_ids):
        return self.model(torch.tensor([[EOS, *token_ids]])).logits[0].log_softmax(-1)

    def next_logprobs(self, body, new):
        prompt = self.encode(body["prompt"])
        logprobs, end = self.logprobs(prompt + new)[-1], body["alpha_src_penalty_end_idx"]
        logprobs[
            [PAD, *([EOS, self.encode(body["stop"])[0]] if len(new) < body["min_tokens"] else [])]
        ] = -torch.inf
        for tokens, suffix in ((new, ""), ([EOS, *prompt][: end if end > 0 else None], "_src")):
            for token, count in Counter(tokens).items():
                logprobs[token] -= body[f"alpha_presence{suffix}"] + count * round(
                    body[f"alpha_frequency{suffix}"], 1
                )
        return logprobs

    def assert_greedy(self, body, choice):
        new, scores = [], []
        while len(new) < body["max_tokens"] - 1 and new[-1:] != self.encode(body["stop"])[:1]:
            score, token = self.next_logprobs(body, new).max(0)
            if token == EOS:
                break
            new, scores = [*new, int(token)], [*scores, float(score)]
        assert choice["text"] == self.tokenizer.decode(new, skip_special_tokens=True)
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(scores, abs=1e-4)
        return new

    def assert_scored(self, token_ids, choice):
        found, expected = (
            choice["logprobs"],
            self.logprobs(token_ids)[:-1].gather(1, torch.tensor(token_ids)[:, None]),
        )
        assert (found["tokens"][0], found["token_logprobs"][0]) == ("</s>", None)
        assert found["token_logprobs"][1:] == pytest.approx(expected.flatten().tolist(), abs=1e-4)
        assert choice["text"] == self.tokenizer.decode(token_ids) == "".join(found["tokens"][1:])
        assert found["text_offset"] == [
            len(self.tokenizer.decode(token_ids[:at])) for at in range(len(token_ids))
        ]

    def assert_sampled(self, body, choice):
        """A token is known by its logprob, and has to lie in that step's nucleus."""
        new, since, ends = [], None, [self.encode(mark)[0] for mark in ".?!"]
        for score in choice["logprobs"]["token_logprobs"]:
            logprobs = self.next_logprobs(body, new).log_softmax(0)
            gap, token = (logprobs - score).abs().min(0)
            share = 0.9 if since is None else max(0.3, 0.9 * 0.9 ** max(0, since - 1))
            assert gap < 1e-4 and logprobs[logprobs > logprobs[token]].exp().sum() < share + 1e-4
            new, since = [*new, int(token)], 0 if token in ends else (since or 0) + 1
        assert body["min_tokens"] <= len(new) < body["max_tokens"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return Original(tmp_path_factory.mktemp("metaseq"))


@pytest.fixture(scope="module")
def ask(serve, original):
    with serve(original.path) as server:
        yield lambda body, route="/completions": server.http.post(route, json=body).json()


def test_greedy_with_penalties_a_stop_token_and_min_tokens(ask, original):
    response = ask(PARLAI)
    assert response.keys() == {"id", "object", "created", "model", "choices"}
    assert (
        response["choices"][0]["logprobs"].items()
        >= {"top_logprobs": None, "finish_reason": "length"}.items()
    )
    original.assert_greedy(PARLAI, response["choices"][0])
    for end in (-1, 3):
        body = PARLAI | PENALTIES | {"max_tokens": 30, "alpha_src_penalty_end_idx": end}
        new = original.assert_greedy(body, ask(body, "/v2/engines/any/completions")["choices"][0])
    stop = (
        next(text for token in new[1:] if (text := original.tokenizer.decode(token)).isascii())
        + " and more"
    )
    for least in (0, 25):
        stopping = body | {"stop": stop, "min_tokens": least}
        assert (len(original.assert_greedy(stopping, ask(stopping)["choices"][0])) < 25) == (
            least == 0
        )


def test_samples_keep_to_the_factual_nucleus_and_the_best_come_first(ask, original):
    choices = ask(DIALOGUE | {"n": 3, "best_of": 100})["choices"]
    for choice in choices:
        original.assert_sampled(DIALOGUE, choice)
    assert len({choice["text"] for choice in choices}) == 3
    whole = ask(DIALOGUE | {"n": 4, "min_tokens": 40})["choices"]
    sums = [sum(choice["logprobs"]["token_logprobs"]) for choice in whole]
    assert sums == sorted(sums, reverse=True)


def test_the_nucleus_narrows_through_a_sentence():
    nucleus = FactualNucleus(
        temperature=1, top_p=0.9, decay=0.5, min_top_p=0.3, sentence_end_ids=frozenset()
    )
    assert [nucleus.top_p_at(since) for since in (None, 0, 1, 2, 3)] == [0.9, 0.9, 0.9, 0.45, 0.3]


@pytest.mark.parametrize(
    "prompt", [SCORING["prompt"], "the river ran past. " * 500], ids=["short", "cut from the left"]
)
def test_scoring(ask, original, prompt):
    original.assert_scored(
        original.encode(prompt)[-127:], ask(SCORING | {"prompt": prompt})["choices"][0]
    )


@pytest.mark.slow
def test_on_four_ranks_from_loading_to_a_drain(original):
    flags = "--ranks", "4", "--device", "cpu", "--host", "localhost", "--port", "0", "--json"
    with subprocess.Popen(
        [sys.executable, "-m", "outsize", "serve", original.path, *flags], stdout=subprocess.PIPE
    ) as process:
        try:
            port = _port_of(process.pid)
            with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http:
                assert (health := http.get("/health")).status_code == 503 and health.json()["phase"]
                assert json.loads(process.stdout.readline())["url"].endswith(f":{port}")
                greedy, sampled, scored = (
                    http.post("/completions", json=b).json()["choices"][0]
                    for b in (PARLAI, DIALOGUE, SCORING)
                )
                original.assert_greedy(PARLAI, greedy)
                original.assert_sampled(DIALOGUE, sampled)
                original.assert_scored(original.encode(SCORING["prompt"]), scored)
                body = {"prompt": "the", "max_tokens": 40, "ignore_eos": True, "stream": True}
                with http.stream("POST", "/v1/completions", json=body) as stream:
                    process.send_signal(signal.SIGTERM)
                    assert (
                        stream.read().endswith(b"data: [DONE]\n\n")
                        and b'"finish_reason": "length"' in stream.content
                    )
            assert process.wait(60) == 0
        finally:
            process.kill()


def _port_of(pid):
    while not (
        listening := [
            each for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"
        ]
    ):
        time.sleep(0.01)
    return listening[0].laddr.port
