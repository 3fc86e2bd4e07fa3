"""The Python interface: `plan`, `load` and the model that it returns."""

import weakref
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, overload

from outsize.distributed.rank_info import shared_rank_info
from outsize.distributed.worker_main import follow
from outsize.inference.chat.deltas import Content, Delta
from outsize.inference.chat.grammar import COMPILE_BYTES
from outsize.inference.chat.settings import NO_CHAT_SETTINGS, ChatSettings
from outsize.inference.generation_request import GenerationRequest, Result
from outsize.inference.loaded_model import LoadedModel
from outsize.inference.request_factory import (
    DEFAULT_NEW_TOKENS,
    as_messages,
    make_request,
    workload_for,
)
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.scoring_request import ScoringRequest
from outsize.inference.startup.engine_builder import open_builder
from outsize.inference.startup.workload import Workload
from outsize.inference.tokenizer.tokenizer import Messages, Prompt
from outsize.options import Options
from outsize.planner.catalog.machines import find_machine
from outsize.planner.plan import Plan
from outsize.utils.reporter import Reporter

_MIN_OPEN_ANSWER_TOKENS = DEFAULT_NEW_TOKENS // 2  # An answer of no set length gets this room.
_MAX_CONSTRAINED_ROWS = 8


def plan(
    model: str | Path,
    *,
    prompt_tokens: int | None = None,
    max_new_tokens: int | None = None,
    batch: int | None = None,
    hardware: str | Path | None = None,
    **options: Any,
) -> Plan:
    """Return what `load` would do or, given lengths, what answering `batch` such prompts takes.

    It reads no weights, and does not raise when the job is too large: see `Plan.fits`.
    `hardware` names another machine to plan for, as `--hardware` does.
    """
    settings = Options(**options)
    machine = None if hardware is None else find_machine(hardware, settings.ram)
    with open_builder(model, settings, Reporter(), planning_only=True, machine=machine) as builder:
        if prompt_tokens is None and max_new_tokens is None and batch is None:
            return builder.plan(builder.open_workload())
        return builder.plan(workload_for(builder.setup, prompt_tokens, max_new_tokens, batch))


def load(model: str | Path, **options: Any) -> "Model":
    """Download a model if need be, and load it inside a budget.

    The options are the command line's: `ram`, `vram`, `disk`, `scratch`, `device`, `dtype`, `io`,
    `context`, `tokenizer`, `chat_template`, `download_dir`, `random_weights`, `adapter`, `draft`,
    `quantize`, `kv_dtype`, `kv_evict`, `kv_keep`, `ranks` and `parallel`. `ram` bounds the whole
    process, with what it holds already, and the other ranks on its host.

    Under torchrun, `ranks` equal to the world's size shares one model. Only rank 0 returns then.
    The others serve it, and exit when it closes the model.
    """
    settings = Options(**options)
    rank_info = shared_rank_info(settings.ranks, by_default=False)
    if rank_info and rank_info.rank:
        follow(rank_info)
    with ExitStack() as stack:
        builder = stack.enter_context(open_builder(model, settings, Reporter()))
        workload = builder.open_workload()
        loaded = LoadedModel(builder, workload, builder.plan(workload))
        return Model(loaded, stack.pop_all())


class Model:
    """A model inside its budget. Get one from `load`, and close it or use it in a `with` block.

    A prompt is text, a list of chat messages or a list of token ids. Text goes into the chat
    template unless `raw` is set. The settings are `max_new_tokens`, `temperature`, `top_p`,
    `top_k`, `min_p`, `repetition_penalty`, `seed`, `stop`, `ignore_eos` and `think`, with the
    model's own as defaults. A chat also takes `system`, `tools`, `tool_choice`,
    `parallel_tool_calls` and `template_options`, and any answer can be held to a JSON `schema`.
    """

    def __init__(
        self, loaded: LoadedModel, resources: ExitStack | None = None, reserved_bytes: int = 0
    ) -> None:
        self._reserved_bytes = reserved_bytes  # Every later plan keeps these for the caller too.
        self._loaded = loaded
        self._setup = loaded.builder.setup
        may_grow = loaded.workload.is_open
        self._max_context = self._setup.context_limit if may_grow else loaded.plan.context_tokens
        self._release = weakref.finalize(self, (resources or ExitStack()).close)

    @property
    def plan(self) -> Plan:
        """Return the plan in force.

        A longer sequence, a list of prompts or `score` may replace it, inside the same budget.
        """
        return self._loaded.plan

    @overload
    def generate(self, prompt: Prompt, *, raw: bool = False, **settings: Any) -> Result: ...
    @overload
    def generate(
        self, prompt: Sequence[str] | Sequence[Messages], *, raw: bool = False, **settings: Any
    ) -> list[Result]: ...
    def generate(self, prompt: Any, *, raw: bool = False, **settings: Any) -> Result | list[Result]:
        """Return the whole answer to a prompt, or the answers to a list, which run as a batch."""
        if _is_list_of_prompts(prompt):
            return self._generate_batch(prompt, raw, settings)
        request, fills_context = self._single_request(prompt, raw, settings)
        self._make_room_for_answer(request, fills_context)
        self._loaded.complete([request])
        return self._result(request)

    def stream(
        self, prompt: Prompt, *, raw: bool = False, **settings: Any
    ) -> Generator[str, None, Result]:
        """Yield the answer's text as it is written. The generator returns the `Result`."""
        return _content_of(self.stream_deltas(prompt, raw=raw, **settings))

    def stream_deltas(
        self, prompt: Prompt, *, raw: bool = False, **settings: Any
    ) -> Generator[Delta, None, Result]:
        """Do as `stream`, but yield the reasoning and the tool calls too, each piece as an object.

        Those are `Reasoning`, `Content`, `CallStart` and `CallArguments`.
        """
        # A bad prompt or setting raises here, not at the first `next`.
        return self._stream(*self._single_request(prompt, raw, settings))

    def score(self, context: Prompt, continuation: str | Sequence[int]) -> list[float]:
        """Return the natural log-probability of each token of `continuation`.

        A context of messages goes into the chat template, and one of text does not.
        """
        tokenizer = self._setup.tokenizer
        if messages := as_messages(self._setup, context, raw=True):
            context = self._setup.chat.turn(messages, NO_CHAT_SETTINGS, self._max_context).token_ids
        token_ids, num_given = tokenizer.encode_pair(context, continuation, self._max_context)
        self._make_room(len(token_ids) - 1, len(token_ids), scores=True)
        request = ScoringRequest(token_ids, num_given)
        self._loaded.complete([request])
        if request.error:
            raise request.error
        return request.logprobs

    def _generate_batch(
        self, prompts: Sequence[Prompt], raw: bool, settings: dict[str, Any]
    ) -> list[Result]:
        params, chat = self._read_settings(settings)
        requests = [
            make_request(self._setup, prompt, params, raw=raw, chat=chat) for prompt in prompts
        ]
        # Each grammar is large, so the plan holds only a few at a time.
        group_size = _MAX_CONSTRAINED_ROWS if self._compiler_bytes(chat) else len(requests)
        if requests:
            workload = Workload.of((each.prompt_tokens, each.max_new_tokens) for each in requests)
            held_bytes = workload.result_bytes() + self._compiler_bytes(chat)
            num_rows = min(group_size, len(requests))
            held_bytes += num_rows * max(each.grammar_bytes for each in requests)
            self._loaded.make_room(replace(workload, rows=num_rows, held_bytes=held_bytes))
            for start in range(0, len(requests), group_size):
                self._loaded.complete(requests[start : start + group_size])
        measured_peak = self._loaded.measured_peak()
        return [request.result(self.plan.planned_peak, measured_peak) for request in requests]

    def _single_request(
        self, prompt: Prompt, raw: bool, settings: dict[str, Any]
    ) -> tuple[GenerationRequest, bool]:
        """Return a request, and whether its answer may fill whatever context the plan has."""
        params, chat = self._read_settings(settings)
        fills_context = params.max_new_tokens is None
        if fills_context:
            params = replace(params, max_new_tokens=_MIN_OPEN_ANSWER_TOKENS)
        request = make_request(
            self._setup, prompt, params, raw=raw, chat=chat, context_tokens=self._max_context
        )
        request.shows_progress = True
        return request, fills_context

    def _read_settings(self, settings: dict[str, Any]) -> tuple[SamplingParams, ChatSettings]:
        """Check a call's settings, and make room in the plan to compile any grammar."""
        chat = ChatSettings.take_from(settings)
        params = self._setup.text.sampling.overridden(settings)
        workload = self._loaded.workload
        held_bytes = self._reserved_bytes + self._compiler_bytes(chat)
        if held_bytes > workload.held_bytes:
            self._loaded.make_room(replace(workload, held_bytes=held_bytes))
        return params, chat

    def _compiler_bytes(self, chat: ChatSettings) -> int:
        return 0 if chat == NO_CHAT_SETTINGS else self._setup.chat.compiler_bytes(chat)

    def _stream(
        self, request: GenerationRequest, fills_context: bool
    ) -> Generator[Delta, None, Result]:
        self._make_room_for_answer(request, fills_context)
        num_yielded = 0
        with closing(self._loaded.run_all([request])) as steps:
            for _ in steps:
                deltas = request.deltas[num_yielded:]
                num_yielded += len(deltas)
                yield from deltas
        return self._result(request)

    def _make_room_for_answer(self, request: GenerationRequest, fills_context: bool) -> None:
        context_tokens = request.max_num_tokens + 1
        held_bytes = request.grammar_bytes + COMPILE_BYTES if request.grammar_bytes else 0
        self._make_room(request.prompt_tokens, context_tokens, scores=False, held_bytes=held_bytes)
        if fills_context:
            request.max_num_tokens = self.plan.context_tokens - 1

    def _make_room(
        self, prompt_tokens: int, context_tokens: int, *, scores: bool, held_bytes: int = 0
    ) -> None:
        """Plan again if one sequence does not fit, with room to grow if the budget allows."""
        held_bytes += self._reserved_bytes
        needed = Workload(
            context_tokens, prompt_tokens, prompt_tokens, scores=scores, held_bytes=held_bytes
        )
        if self._loaded.workload.holds(needed):
            return
        roomy_tokens = max(context_tokens * 3 // 2, self.plan.context_tokens)
        choices = [
            Workload.any_prompt(num_tokens, scores=scores, held_bytes=held_bytes)
            for num_tokens in (min(roomy_tokens, self._max_context), context_tokens)
        ]
        self._loaded.make_room(*choices)

    def _result(self, request: GenerationRequest) -> Result:
        return request.result(self.plan.planned_peak, self._loaded.measured_peak())

    def close(self) -> None:
        """Free the model's memory, remove its scratch files, and end any other ranks."""
        try:
            self._loaded.close()
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _content_of(deltas: Generator[Delta, None, Result]) -> Generator[str, None, Result]:
    with closing(deltas):
        while True:
            try:
                delta = next(deltas)
            except StopIteration as end:
                result: Result = end.value
                return result
            if isinstance(delta, Content):
                yield delta.text


def _is_list_of_prompts(prompt: object) -> bool:
    """Tell a list of prompts from one prompt that is a list of messages or of token ids."""
    if not isinstance(prompt, list | tuple):
        return False
    return all(isinstance(item, str | list | tuple) for item in prompt)
