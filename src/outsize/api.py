"""The Python interface: `plan`, `load` and the model that it returns."""

import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from outsize.distributed.rank_info import shared_rank_info
from outsize.distributed.worker_main import follow
from outsize.errors import OutsizeError
from outsize.inference.engine import Engine
from outsize.inference.generation_request import GenerationRequest, Result
from outsize.inference.request import Request, ScoringRequest
from outsize.inference.startup.job import DEFAULT_NEW_TOKENS, Preparation
from outsize.inference.startup.workload import Workload
from outsize.inference.tokenizer.tokenizer import Messages, Prompt
from outsize.options import Options
from outsize.planner.catalog.machines import find_machine
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import Plan
from outsize.utils.reporter import Reporter

AnyRequest = TypeVar("AnyRequest", bound=Request)


def plan(
    model: str | Path,
    *,
    prompt_tokens: int | None = None,
    max_new_tokens: int | None = None,
    batch: int | None = None,
    hardware: str | Path | None = None,
    **options: Any,
) -> Plan:
    """What `load` would do with these options or, given lengths, what answering `batch` such prompts takes.

    It reads no weights, and does not raise when the job is too large: see `Plan.fits`. `hardware` names another
    machine to plan for, as `--hardware` does.
    """
    settings = Options(**options)
    machine = None if hardware is None else find_machine(hardware, settings.ram)
    with closing(
        Preparation(model, settings, Reporter(), planning_only=True, machine=machine)
    ) as preparation:
        if prompt_tokens is None and max_new_tokens is None and batch is None:
            return preparation.plan(preparation.open_workload())
        return preparation.plan(preparation.workload(prompt_tokens, max_new_tokens, batch))


def load(model: str | Path, **options: Any) -> "Model":
    """Downloads a model if need be, and readies it inside a budget.

    The options are the command line's: `ram`, `vram`, `disk`, `scratch`, `device`, `dtype`, `io`, `context`,
    `tokenizer`, `download_dir`, `random_weights`, `adapter`, `draft`, `quantize`, `kv_dtype`, `kv_evict`, `kv_keep`,
    `ranks` and `parallel`. `ram` bounds the whole process, with what it holds already, and the other ranks on its host.

    Under torchrun, `ranks` equal to the world's size shares one model. Only rank 0 returns then: the others serve it,
    and exit when it closes the model.
    """
    settings = Options(**options)
    if (place := shared_rank_info(settings.ranks, by_default=False)) and place.rank:
        follow(place)
    with ExitStack() as stack:
        preparation = stack.enter_context(closing(Preparation(model, settings, Reporter())))
        workload = preparation.open_workload()
        return Model(preparation, workload, preparation.plan(workload), stack)


class Model:
    """A model inside its budget. Get one from `load`, and close it or use it in a `with` block.

    A prompt is text, a list of chat messages or a list of token ids. Text goes into the chat template unless `raw`.
    The settings are `max_new_tokens`, `temperature`, `top_p`, `top_k`, `min_p`, `repetition_penalty`, `seed`, `stop`,
    `ignore_eos` and `no_think`, with the model's own as defaults.
    """

    def __init__(
        self,
        preparation: Preparation,
        workload: Workload,
        plan: Plan,
        owned: ExitStack | None = None,
    ) -> None:
        self.plan = plan
        """The plan in force. A longer sequence, a list of prompts or `score` may replace it, inside the same budget."""
        self._preparation, self._workload, self._lock = preparation, workload, threading.Lock()
        self._max_context = preparation.context_limit if workload.is_open else plan.context_tokens
        self._engine: Engine | None = preparation.start(plan)
        self._release = weakref.finalize(self, (owned or ExitStack()).pop_all().close)

    @overload
    def generate(self, prompt: Prompt, *, raw: bool = False, **settings: Any) -> Result: ...
    @overload
    def generate(
        self, prompt: Sequence[str] | Sequence[Messages], *, raw: bool = False, **settings: Any
    ) -> list[Result]: ...
    def generate(self, prompt: Any, *, raw: bool = False, **settings: Any) -> Result | list[Result]:
        """The whole answer to a prompt, or the answers to a list of prompts, which share their passes."""
        if not isinstance(prompt, list | tuple) or not all(
            isinstance(item, str | list | tuple) for item in prompt
        ):
            stream = self.stream(prompt, raw=raw, **settings)
            while True:
                try:
                    next(stream)
                except StopIteration as end:
                    result: Result = end.value
                    return result
        sampling = self._preparation.sampling.overridden(settings)
        answers = [self._preparation.answer(item, raw, sampling) for item in prompt]
        if answers:
            workload = Workload.of((a.prompt_tokens, a.max_new_tokens) for a in answers)
            self._make_room(replace(workload, held_bytes=workload.result_bytes()))
            list(self._run(answers))
        peaks = self.plan.planned_peak, self._measured_peak()
        return [answer.result(*peaks) for answer in answers]

    def stream(
        self, prompt: Prompt, *, raw: bool = False, **settings: Any
    ) -> Generator[str, None, Result]:
        """Yields the answer's text as it is written. The generator's return value is the `Result`."""
        sampling = self._preparation.sampling.overridden(settings)
        min_tokens = sampling.max_new_tokens or DEFAULT_NEW_TOKENS // 2
        answer = self._preparation.answer(
            prompt, raw, replace(sampling, max_new_tokens=min_tokens), self._max_context
        )
        return self._stream(answer, may_fill_context=sampling.max_new_tokens is None)

    def _stream(
        self, answer: GenerationRequest, may_fill_context: bool
    ) -> Generator[str, None, Result]:
        self._make_room_for(answer.prompt_tokens, answer.max_num_tokens + 1, scores=False)
        answer.max_num_tokens = (
            self.plan.context_tokens - 1 if may_fill_context else answer.max_num_tokens
        )
        answer.shows_progress, shown = True, 0
        with self._lock:
            self._open_engine().submit(answer)
        try:
            while not answer.is_finished or shown < len(answer.pieces):
                if shown < len(answer.pieces):
                    yield answer.pieces[shown]
                    shown += 1
                    continue
                with self._lock:
                    self._open_engine().step()
        finally:
            answer.is_finished = True
        return answer.result(self.plan.planned_peak, self._measured_peak())

    def score(self, context: Prompt, continuation: str | Sequence[int]) -> list[float]:
        """The natural log-probability of each token of `continuation`. Only messages go into the chat template."""
        token_ids, num_given = self._preparation.tokenizer.encode_pair(
            context, continuation, self._max_context
        )
        self._make_room_for(len(token_ids) - 1, len(token_ids), scores=True)
        [likelihood] = self._run([ScoringRequest(token_ids, num_given)])
        if likelihood.error:
            raise likelihood.error
        return likelihood.logprobs

    def _run(
        self, requests: Iterable[AnyRequest], on_pass: Callable[[], None] = lambda: None
    ) -> Iterator[AnyRequest]:
        """Yields each as it ends, taking no more from `requests` than the next pass could start."""
        source, unfinished = iter(requests), list[AnyRequest]()
        try:
            while True:
                fresh = list(islice(source, self.plan.batch + 1 - len(unfinished)))
                unfinished += fresh
                if not unfinished:
                    return
                with self._lock:
                    for request in fresh:
                        self._open_engine().submit(request)
                    self._open_engine().step()
                on_pass()
                for request in [request for request in unfinished if request.is_finished]:
                    unfinished.remove(request)
                    yield request
        finally:
            for request in unfinished:
                request.is_finished = True

    def _make_room_for(self, prompt_tokens: int, context_tokens: int, scores: bool) -> None:
        if not self._workload.holds(
            Workload(context_tokens, prompt_tokens, prompt_tokens, scores=scores)
        ):
            roomy = min(max(context_tokens * 3 // 2, self.plan.context_tokens), self._max_context)
            self._make_room(
                *(Workload.any_prompt(size, scores=scores) for size in (roomy, context_tokens))
            )

    def _make_room(self, *choices: Workload) -> None:
        """Plans again for the first that fits, which trades resident weights for KV cache or the other way."""
        with self._lock:
            engine, preparation = self._open_engine(), self._preparation
            if self._workload.holds(choices[-1]):
                return
            while not engine.batcher.is_idle:  # streams that are still open keep their text
                engine.step()
            engine.close()
            self._engine = None
            try:
                for workload in choices:
                    if (plan := preparation.plan(workload)).fits:
                        break
                preparation.require(plan)
                self._workload, self.plan = workload, plan
            finally:
                self._engine = preparation.start(self.plan)

    def _measured_peak(self) -> MemoryUsage:
        with self._lock:
            return self._preparation.measured_peak(self._open_engine())

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise OutsizeError("This model is closed.")
        return self._engine

    def close(self) -> None:
        """Returns the model's memory, and removes its scratch files."""
        with self._lock:
            engine, self._engine = self._engine, None
            try:
                if engine:
                    engine.close()
            finally:
                self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
