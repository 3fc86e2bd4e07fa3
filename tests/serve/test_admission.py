"""Requests that compete for memory, leave early or fail."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

import outsize
from outsize.errors import OutsizeError
from outsize.inference.executor import LayerMajorExecutor
from outsize.inference.sampler import Sampler
from outsize.serve import limits, response_writer
from outsize.serve.choice import Choice
from tests.support import tiny

ENDLESS = {"prompt": "Hello", "max_tokens": 2000, "ignore_eos": True, "stream": True}


@pytest.fixture
def cramped(serve, llama, monkeypatch):
    """Two answers at once, and pages for one whole context and a little more."""
    monkeypatch.setattr(limits, "_MIN_BATCH", 2)
    monkeypatch.setattr(limits, "_MAX_BATCH", 2)
    monkeypatch.setattr(limits, "affordable_kv_tokens", lambda _: 0)
    return lambda **options: serve(llama, **options)


def test_a_full_queue_says_when_to_retry_and_a_disconnect_frees_all(cramped, monkeypatch):
    monkeypatch.setattr(response_writer, "_KEEP_ALIVE_SECONDS", 0.05)
    with cramped(queue=1) as server:
        with contextlib.ExitStack() as streams:
            *_, waiting = (
                streams.enter_context(server.http.stream("POST", "/v1/completions", json=ENDLESS))
                for _ in "abc"
            )
            assert next(lines := waiting.iter_lines()) == ": keep-alive" and next(lines) == ""
            server.until(
                lambda status: (
                    (status["running"], status["waiting"]) == (2, 1) and status["kv"]["used"]
                )
            )
            refused = server.http.post("/v1/completions", json=ENDLESS)
            assert (refused.status_code, refused.headers["Retry-After"]) == (
                429,
                "2",
            ) and refused.json()["error"]
            for_parlai = server.http.post("/completions", json={"prompt": "Hello"})
            assert (for_parlai.status_code, for_parlai.headers["Content-Type"]) == (
                429,
                "text/plain",
            )
        server.until(
            lambda status: status["running"] == status["waiting"] == status["kv"]["used"] == 0
        )
        metrics = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = {
            (s.name, *s.labels.values()): s.value for family in metrics for s in family.samples
        }
        assert (
            samples["outsize_responses_total", "429"] == 2
            and 0 < samples["outsize_generated_tokens_total",] < 2000
        )
        assert (
            0
            < samples["outsize_memory_used_bytes", "ram"]
            <= samples["outsize_memory_budget_bytes", "ram"]
        )


def test_answers_that_outgrow_the_pages_take_turns_and_do_not_change(cramped, llama):
    prompts = "Hello", "Good day to you"
    with outsize.load(llama) as model:
        expected = [
            r.text for r in model.generate(prompts, raw=True, max_new_tokens=230, ignore_eos=True)
        ]
    with cramped(context=256) as server:
        body = {"prompt": prompts, "max_tokens": 230, "ignore_eos": True}
        assert [
            c["text"] for c in server.http.post("/v1/completions", json=body).json()["choices"]
        ] == expected
        engine = server.server.app.handler.engine_loop.model.engine
        assert engine.num_tokens_run > sum(
            len(prompt) + 229 for prompt in prompts
        )  # so one did start again


def test_a_long_prompt_does_not_hold_up_a_short_one(cramped):
    with cramped() as server:
        scheduler, order = server.server.app.handler.engine_loop.model.engine.scheduler, []
        scheduler.layout = replace(scheduler.layout, pass_tokens=64)
        with mock.patch.object(
            Choice,
            "append_token",
            lambda self, token, add=Choice.append_token: (
                order.append(self.prompt_tokens) or add(self, token)
            ),
        ):
            body = {"prompt": [[5] * 1500, [6] * 10], "max_tokens": 3, "ignore_eos": True}
            assert server.http.post("/v1/completions", json=body).status_code == 200
    assert order == [10] * 3 + [1500] * 3


def test_a_hybrids_chats_are_kept_too(serve, tmp_path):
    tiny.save_tiny("lfm2", tmp_path)
    with serve(tmp_path) as server:

        def complete(prompt):
            body = {"prompt": prompt, "max_tokens": 1, "logprobs": 0}
            response = server.http.post("/v1/completions", json=body).json()
            return response["usage"]["prompt_tokens_details"]["cached_tokens"], response["choices"][
                0
            ]["logprobs"]

        fresh = complete([5] * 20 + [7, 8])[1]["token_logprobs"]
        assert [complete([first] * 20)[0] for first in (5, 6)] == [0, 0]
        cached_tokens, again = complete([5] * 20 + [7, 8])
        assert cached_tokens == 20 and again["token_logprobs"] == pytest.approx(fresh, abs=1e-4)


def test_one_requests_failure_leaves_the_others_alone(server):
    def sample(self, logits, token_ids, real=Sampler.sample):
        if len(token_ids) == len("bad"):
            raise ZeroDivisionError
        return real(self, logits, token_ids)

    with mock.patch.object(Sampler, "sample", sample), ThreadPoolExecutor(2) as pool:
        bodies = [{"prompt": prompt, "max_tokens": 8} for prompt in ("bad", "good")]
        bad, good = pool.map(lambda body: server.http.post("/v1/completions", json=body), bodies)
    assert (bad.status_code, bad.json()["error"]["type"], good.status_code) == (
        500,
        "server_error",
        200,
    )


def test_when_the_engine_dies_every_request_fails(cramped):
    with cramped() as server, server.http.stream("POST", "/v1/completions", json=ENDLESS) as stream:
        with mock.patch.object(
            LayerMajorExecutor, "run", side_effect=OutsizeError("The disk is gone.")
        ):
            last = [line for line in stream.iter_lines() if line][-1]
        assert "The disk is gone" in json.loads(last.removeprefix("data: "))["error"]["message"]
        assert server.http.post("/v1/completions", json={"prompt": "Hello"}).status_code == 500
        assert httpx2.get(f"{server.url}/health").status_code == 503
        assert str(server.ended.exception(60)) == "The disk is gone."
