"""The Python interface: `plan`, `load` and the model that it returns."""

import threading
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, Self, overload

from outsize.errors import InputError, OutsizeError
from outsize.generate.answer import Result, Step, write_answer
from outsize.generate.engine import Engine
from outsize.generate.sampling import Sampling
from outsize.generate.text import TextStream
from outsize.generate.tokenizer import Messages, Prompt
from outsize.job import Preparation
from outsize.options import Options, require_positive
from outsize.planner.plan import Plan
from outsize.reporter import Reporter

DEFAULT_NEW_TOKENS = 512


def plan(
    model: str | Path, *, prompt_tokens: int | None = None, max_new_tokens: int | None = None, **options: Any
) -> Plan:
    """What `load` would do with these options or, given `prompt_tokens`, what one answer to such a prompt takes.

    It reads no weights, and does not raise when the job is too large: see `Plan.fits`.
    """
    preparation = Preparation(model, Options(**options), Reporter(), planning_only=True)
    if prompt_tokens is None and max_new_tokens is None:
        return preparation.plan()
    return plan_answer(preparation, prompt_tokens, max_new_tokens)


def plan_answer(preparation: Preparation, prompt_tokens: int | None, max_new_tokens: int | None) -> Plan:
    require_positive("prompt_tokens", prompt_tokens)
    require_positive("max_new_tokens", max_new_tokens)
    limit = preparation.context_limit
    if prompt_tokens and prompt_tokens >= limit:
        raise InputError(f"--prompt-tokens is {prompt_tokens:,}, and the context is {limit:,} with the answer.")
    new_tokens = max_new_tokens or preparation.sampling.max_new_tokens or DEFAULT_NEW_TOKENS
    return preparation.plan(prompt_tokens or min(64, max(1, limit - 1)), new_tokens)


def load(model: str | Path, **options: Any) -> "Model":
    """Downloads a model if need be, and readies it inside a budget.

    The options are the command line's: `ram`, `vram`, `disk`, `scratch`, `device`, `dtype`, `io`, `context`,
    `tokenizer`, `download_dir` and `random_weights`. `ram` bounds the whole process, with what it holds already.
    """
    preparation = Preparation(model, Options(**options), Reporter())
    return Model(preparation, preparation.plan())


class Model:
    """A model inside its budget. Get one from `load`, and close it or use it in a `with` block.

    A prompt is text, a list of chat messages or a list of token ids. Text goes into the chat template unless `raw`.
    The settings are `max_new_tokens`, `temperature`, `top_p`, `top_k`, `min_p`, `repetition_penalty`, `seed`, `stop`
    and `ignore_eos`, with the model's own as defaults.
    """

    def __init__(self, preparation: Preparation, plan: Plan, *, may_grow: bool = True) -> None:
        self.plan = plan
        """The plan in force. With no `context` option, a longer sequence replaces it, inside the same budget."""
        self._preparation, self._lock = preparation, threading.Lock()
        self._most_context = preparation.context_limit if may_grow else plan.context_tokens
        self._engine: Engine | None = preparation.start(plan)

    @overload
    def generate(self, prompt: Prompt, *, raw: bool = False, **settings: Any) -> Result: ...
    @overload
    def generate(
        self, prompt: Sequence[str] | Sequence[Messages], *, raw: bool = False, **settings: Any
    ) -> list[Result]: ...
    def generate(self, prompt: Any, *, raw: bool = False, **settings: Any) -> Result | list[Result]:
        """The whole answer to a prompt, or a list of answers to a list of prompts."""
        if isinstance(prompt, list | tuple) and all(isinstance(item, str | list | tuple) for item in prompt):
            streams = [self.stream(item, raw=raw, **settings) for item in prompt]  # every prompt is checked first
            return [_finish(stream) for stream in streams]
        return _finish(self.stream(prompt, raw=raw, **settings))

    def stream(self, prompt: Prompt, *, raw: bool = False, **settings: Any) -> Generator[str, None, Result]:
        """Yields the answer's text as it is written. The generator's return value is the `Result`."""
        preparation, tokenizer = self._preparation, self._preparation.tokenizer
        sampling = preparation.sampling.overridden(settings)
        token_ids = tokenizer.encode(prompt, raw=raw, most_tokens=self._most_context - 1)
        continues = isinstance(prompt[0], int) or (isinstance(prompt, str) and (raw or not tokenizer.has_chat_template))
        text = TextStream(tokenizer.decode, sampling.stop_strings, token_ids[-4:] if continues else ())
        return self._answer(token_ids, sampling, text)

    def _answer(self, token_ids: list[int], sampling: Sampling, text: TextStream) -> Generator[str, None, Result]:
        preparation = self._preparation
        with self._lock:
            self._make_room(len(token_ids), sampling.max_new_tokens or DEFAULT_NEW_TOKENS // 2)
        room = self.plan.context_tokens - len(token_ids)
        return (
            yield from write_answer(
                self._step, token_ids, sampling, min(room, sampling.max_new_tokens or room), preparation.eos_ids, text,
                lambda: (self.plan.planned_peak, preparation.measured_peak(self.plan)),
            )
        )  # fmt: skip

    def _step(self, token_ids: list[int]) -> Step:
        with self._lock:
            engine = self._open_engine()
            passes, bytes_read = engine.passes, engine.bytes_read
            return Step(engine.logits(token_ids)[0], engine.passes - passes, engine.bytes_read - bytes_read)

    def _make_room(self, prompt_tokens: int, new_tokens: int) -> None:
        """Trades resident weights for KV cache when a sequence outgrows the plan."""
        engine, needed = self._open_engine(), min(prompt_tokens + new_tokens, self._most_context)
        if needed <= self.plan.context_tokens:
            return
        engine.close()
        self._engine = None
        try:
            roomy = self._preparation.plan_context(min(needed * 3 // 2, self._most_context))
            plan = roomy if roomy.fits else self._preparation.plan_context(needed)
            self._preparation.require(plan)
            self.plan = plan
        finally:
            self._engine = self._preparation.start(self.plan)

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise OutsizeError("This model is closed.")
        return self._engine

    def close(self) -> None:
        """Returns the model's memory, and removes its scratch files."""
        with self._lock:
            if self._engine:
                self._engine.close()
                self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _finish(stream: Generator[str, None, Result]) -> Result:
    while True:
        try:
            next(stream)
        except StopIteration as end:
            result: Result = end.value
            return result
