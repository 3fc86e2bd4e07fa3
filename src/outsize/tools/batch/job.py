"""A batch job, which reads its input twice: once to plan from, and once to answer."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from outsize.errors import InputError, OutsizeError
from outsize.inference.generation_request import GenerationRequest
from outsize.inference.loaded_model import LoadedModel
from outsize.inference.request_factory import make_request
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.tools.batch.results import DIGEST_CHARACTERS, ResultsFile, digest
from outsize.tools.batch.rows import BatchRow
from outsize.utils.reporter import Advance

_BYTES_PER_CHARACTER = 12  # A record takes this much RAM while it is read and parsed.
# --kv-keep is digested as the tokens kept of such a prompt, so that 0.4 and 40% are the same.
_DIGESTED_PROMPT_TOKENS = 10**6


class InputChangedError(OutsizeError):
    """The input differs between its two readings, so the results cannot be continued."""

    def __init__(self, input_name: str) -> None:
        super().__init__(
            f"{input_name} was modified while the batch was running. "
            "Run the batch again with a new output file."
        )


@dataclass(frozen=True)
class _PendingRow:
    """A row that has no result yet."""

    position: int
    """Its place among the input's rows, from 1. The results file knows it by that."""
    row: BatchRow
    """The row without its prompt, which need not be kept once it is tokenized."""
    request: GenerationRequest | None = None
    problem: str | None = None
    """Why there is no request."""


class BatchJob:
    """Answers the rows that `results` lacks. Call `survey`, `begin` and `run`, in that order.

    `read_rows` must give the same rows, from the first, each time that it is called. `raw` and
    `settings` apply to every row, unless the row has settings of its own.
    """

    def __init__(
        self,
        setup: Setup,
        results: ResultsFile,
        *,
        read_rows: Callable[[], Iterable[BatchRow]],
        input_name: str,
        raw: bool,
        settings: dict[str, Any],
    ) -> None:
        self.results = results
        self.num_rows = 0
        self.num_new_tokens = 0
        self._setup = setup
        self._read_rows = read_rows
        self._input_name = input_name
        self._raw = raw
        self._settings = settings
        self._input_digest = ""
        self._longest_row_characters = 0

    def survey(self) -> Workload:
        """Read the whole input, and return the workload of the rows that are left.

        It refuses results that came from another input or from other settings.
        """
        requests = (pending.request for pending in self._pending_rows() if pending.request)
        workload = Workload.of((each.prompt_tokens, each.max_new_tokens) for each in requests)
        self.results.check(self._input_digest, self._settings_digest())
        return replace(workload, held_bytes=self._longest_row_characters * _BYTES_PER_CHARACTER)

    def begin(self) -> None:
        """Refuse the results of another model, or get ready to write. The weights must be local."""
        model_digest = digest(self._setup.bundle.identity())
        self.results.begin(self._input_digest, self._settings_digest(), model_digest)

    def run(self, model: LoadedModel | None, advance: Advance) -> None:
        """Write a result for each row that is left. `advance` counts rows, and parts of rows.

        No model is needed if `survey` found that every such row has a problem.
        """
        if model:
            self._answer_rows(model, advance)
            return
        for pending in self._pending_rows():
            if pending.request:
                raise InputChangedError(self._input_name)
            self._write_error(pending, pending.problem)

    def _answer_rows(self, model: LoadedModel, advance: Advance) -> None:
        running: dict[GenerationRequest, _PendingRow] = {}

        def requests() -> Iterator[GenerationRequest]:
            for pending in self._pending_rows():
                if pending.request is None:
                    self._write_error(pending, pending.problem)
                    continue
                if pending.request.max_num_tokens >= model.plan.context_tokens:
                    raise InputChangedError(self._input_name)  # The plan held the longest row.
                running[pending.request] = pending
                yield pending.request

        num_finished = 0
        reported_rows = 0.0
        for outputs in model.run_all(requests()):
            finished = [output.request for output in outputs if output.is_last]
            for request in finished:
                assert isinstance(request, GenerationRequest)
                self._write_answer(running.pop(request), request)
            num_finished += len(finished)
            done_rows = num_finished + sum(map(_share_done, running))
            advance(done_rows - reported_rows)
            reported_rows = done_rows

    def _pending_rows(self) -> Iterator[_PendingRow]:
        """Read the input, and yield the rows that have no result.

        The first reading notes the input's size and digest, and a later one must find the same.
        """
        hasher = hashlib.sha256()
        for position, row in enumerate(self._read_rows(), start=1):
            if self.results.version == 1:  # It passed over a row's `think`.
                row.settings.pop("think", None)
            text = json.dumps([row.id, row.prompt, row.raw, row.settings], sort_keys=True)
            hasher.update(text.encode())
            self.num_rows = max(self.num_rows, position)
            self._longest_row_characters = max(self._longest_row_characters, len(text))
            if position not in self.results:
                yield self._tokenize(position, row)
        input_digest = hasher.hexdigest()[:DIGEST_CHARACTERS]
        if self._input_digest and input_digest != self._input_digest:
            raise InputChangedError(self._input_name)
        self._input_digest = input_digest

    def _tokenize(self, position: int, row: BatchRow) -> _PendingRow:
        """Return a row with its request, or with the reason why it cannot have one."""
        without_prompt = replace(row, prompt=None)
        if row.problem:
            return _PendingRow(position, without_prompt, problem=row.problem)
        try:
            params = self._setup.text.sampling.overridden(self._settings | row.settings)
            request = make_request(
                self._setup,
                row.prompt,
                params,
                raw=self._raw or row.raw,
                verbatim=self.results.version == 1,
            )
        except InputError as error:
            return _PendingRow(position, without_prompt, problem=str(error))
        return _PendingRow(position, without_prompt, request)

    def _settings_digest(self) -> str:
        """Return a digest of all the settings that change answers. Results files hold it.

        A setting at its default is left out, so that adding a new one changes no digest.
        """
        defaults = asdict(SamplingParams())
        params = asdict(self._setup.text.sampling.overridden(self._settings))
        changed = {name: value for name, value in params.items() if value != defaults[name]}
        if changed.get("think") == "off":  # It is the same as --no-think.
            changed["no_think"] = bool(changed.pop("think"))
        options = self._setup.options
        if self._raw:
            changed["raw"] = True
        if options.context:
            changed["context"] = options.context
        if options.kv_dtype == "int8":
            changed["int8"] = True
        if options.dtype != "auto":
            changed["dtype"] = options.dtype
        if options.evicts:
            changed["keep"] = options.kept_tokens(_DIGESTED_PROMPT_TOKENS)
        if options.quantizes:
            changed["quantize"] = options.quantize
        return digest(changed)

    def _write_answer(self, pending: _PendingRow, request: GenerationRequest) -> None:
        if request.error:
            self._write_error(pending, request.error)
        else:
            answer = {
                "text": request.text,
                "token_ids": request.new_token_ids,
                "finish_reason": request.finish_reason,
            }
            if reasoning := request.answer.reasoning:
                answer["reasoning"] = reasoning
            self.results.add(pending.position, pending.row.id, answer)
        self.num_new_tokens += len(request.new_token_ids)

    def _write_error(self, pending: _PendingRow, problem: object) -> None:
        outcome = {"error": f"Row {pending.row.number}: {problem}"}
        self.results.add(pending.position, pending.row.id, outcome)


def _share_done(request: GenerationRequest) -> float:
    """Return how far a request has got, if its answer is going to be of the longest."""
    return min(1, request.num_computed / request.max_num_tokens)
