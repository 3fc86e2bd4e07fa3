"""A batch job, which reads its input twice: once to plan from, and once to answer."""

import difflib
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from outsize.errors import InputError, OutsizeError
from outsize.inference.chat.grammar import COMPILE_BYTES
from outsize.inference.chat.settings import NO_CHAT_SETTINGS, ChatSettings
from outsize.inference.generation_request import GenerationRequest
from outsize.inference.loaded_model import LoadedModel
from outsize.inference.request_factory import make_request
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.tools.batch.prompt_template import as_text
from outsize.tools.batch.results import DIGEST_CHARACTERS, ResultsFile, digest
from outsize.tools.batch.row_settings import read_sampling
from outsize.tools.batch.rows import SETTING_FIELDS, BatchRow
from outsize.utils.reporter import Advance

_BYTES_PER_CHARACTER = 12  # A record takes this much RAM while it is read and parsed.
# --kv-keep is digested as the tokens kept of such a prompt, so that 0.4 and 40% are the same.
_DIGESTED_PROMPT_TOKENS = 10**6
_MAX_NAMED_FIELDS = 20
_MAX_KEPT_COLUMNS = 16_384  # It is the width of a sheet in Excel.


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

    `read_rows` must give the same rows, from the first, each time that it is called. `raw`,
    `settings` and `chat` apply to every row, unless the row has settings of its own.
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
        chat: ChatSettings,
        keeps_columns: bool,
    ) -> None:
        self.results = results
        self.num_rows = 0
        self.num_prompts = 0
        """How many of the rows have a prompt."""
        self.first_problem = ""
        self.num_new_tokens = 0
        self.num_cut_answers = 0
        """How many of this run's answers reached the length limit."""
        self.num_broken_answers = 0
        """How many of those had a schema, which they now do not meet."""
        self.kept_names: dict[str, None] = {}
        """The names of the columns that are kept, in the order in which they appear."""
        self._unused_fields: dict[str, None] = {}
        self._setup = setup
        self._read_rows = read_rows
        self._input_name = input_name
        self._raw = raw
        self._settings = settings
        self._chat = chat
        self._keeps_columns = keeps_columns
        self._input_digest = ""
        self._longest_row_characters = 0
        self._kept_characters = 0  # the most of any row
        self._grammar_bytes = 0

    def survey(self) -> Workload:
        """Read the whole input, and return the workload of the rows that are left.

        It refuses results that came from another input or from other settings.
        """
        if self._chat.system or self._chat.schema is not None:
            self._check_chat_settings()
        requests = (pending.request for pending in self._pending_rows() if pending.request)
        workload = Workload.of((each.prompt_tokens, each.max_new_tokens) for each in requests)
        self.results.check(self._input_digest, self._settings_digest())
        compile_bytes = COMPILE_BYTES if self._grammar_bytes else 0
        return replace(
            workload,
            held_bytes=self._longest_row_characters * _BYTES_PER_CHARACTER + compile_bytes,
            row_bytes=self._grammar_bytes + self._kept_characters * _BYTES_PER_CHARACTER,
        )

    def describe_unused_fields(self) -> str:
        """Return the names of the fields that `survey` found no use for, with any likely slips."""
        names = []
        for name in self._unused_fields:
            similar = difflib.get_close_matches(name, SETTING_FIELDS, n=1, cutoff=0.8)
            is_slip = similar and name not in SETTING_FIELDS
            names.append(f"{name} (did you mean {similar[0]}?)" if is_slip else name)
        return ", ".join(names)

    def columns_with_results(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Read the input again once the job has run, and yield each row's columns and result."""
        results = self.results.in_input_order(self.num_rows)
        for row in self._rows():
            result = next(results, None)
            if result is None:
                raise InputChangedError(self._input_name)
            yield row.columns, result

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
        else:
            for pending in self._pending_rows():
                if pending.request:
                    raise InputChangedError(self._input_name)
                self._write_error(pending, pending.problem)
        self.results.finish()

    def _check_chat_settings(self) -> None:
        """Refuse a system message or a schema that would make every row fail."""
        self._make_request("Hello", self._raw, self._settings, self._chat)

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
        """Read the input, and yield the rows that have no result."""
        for position, row in enumerate(self._rows(), start=1):
            if position not in self.results:
                yield self._tokenize(position, row)

    def _rows(self) -> Iterator[BatchRow]:
        """Yield every row. The first reading notes their digest, and a later one must match it."""
        hasher = hashlib.sha256()
        for row in self._read_rows():
            fingerprint = row.fingerprint()
            hasher.update(fingerprint.encode())
            if not self._input_digest:
                self._take_note(row, len(fingerprint))
            yield row
        input_digest = hasher.hexdigest()[:DIGEST_CHARACTERS]
        if self._input_digest and input_digest != self._input_digest:
            raise InputChangedError(self._input_name)
        self._input_digest = input_digest

    def _take_note(self, row: BatchRow, request_characters: int) -> None:
        """Count a row, and record its size and the names of its fields."""
        self.num_rows += 1
        if row.problem:
            self.first_problem = self.first_problem or f"Row {row.number}: {row.problem}"
        else:
            self.num_prompts += 1
        column_characters = len(as_text(row.columns))
        self._longest_row_characters = max(
            self._longest_row_characters, request_characters, column_characters
        )
        for name in row.unused_fields:
            if len(self._unused_fields) < _MAX_NAMED_FIELDS:
                self._unused_fields[name] = None
        if self._keeps_columns:
            self._kept_characters = max(self._kept_characters, column_characters)
            self.kept_names |= dict.fromkeys(row.columns)
            if len(self.kept_names) > _MAX_KEPT_COLUMNS:
                raise InputError(
                    f"{self._input_name} has more than {_MAX_KEPT_COLUMNS:,} different fields, "
                    "which is too many for --keep-columns."
                )

    def _tokenize(self, position: int, row: BatchRow) -> _PendingRow:
        """Return a row with its request, or with the reason why it cannot have one."""
        without_prompt = replace(
            row, prompt=None, chat={}, columns=row.columns if self._keeps_columns else {}
        )
        if row.problem:
            return _PendingRow(position, without_prompt, problem=row.problem)
        try:
            settings = self._settings | read_sampling(row.sampling)
            chat = replace(self._chat, **row.chat)
            request = self._make_request(row.prompt, self._raw or row.raw, settings, chat)
        except InputError as error:
            return _PendingRow(position, without_prompt, problem=str(error))
        self._grammar_bytes = max(self._grammar_bytes, request.grammar_bytes)
        return _PendingRow(position, without_prompt, request)

    def _make_request(
        self, prompt: Any, raw: bool, settings: dict[str, Any], chat: ChatSettings
    ) -> GenerationRequest:
        params = self._default_sampling.overridden(settings)
        is_verbatim = self.results.version == 1 and self._chat == NO_CHAT_SETTINGS
        return make_request(self._setup, prompt, params, raw=raw, chat=chat, verbatim=is_verbatim)

    @property
    def _default_sampling(self) -> SamplingParams:
        """The model's own settings. Results of version 1 did not take those inside a GGUF."""
        text = self._setup.text
        return text.sampling_from_json if self.results.version == 1 else text.sampling

    def _settings_digest(self) -> str:
        """Return a digest of all the settings that change answers. Results files hold it.

        A setting at its default is left out, so that adding a new one changes no digest.
        """
        defaults = asdict(SamplingParams())
        params = asdict(self._default_sampling.overridden(self._settings))
        changed = {name: value for name, value in params.items() if value != defaults[name]}
        if changed.get("think") == "off":  # It is the same as --no-think.
            changed["no_think"] = bool(changed.pop("think"))
        options = self._setup.options
        if self._raw:
            changed["raw"] = True
        if self._chat.system:
            changed["system"] = self._chat.system
        if self._chat.schema is not None:
            changed["schema"] = as_text(self._chat.schema)  # The order of its fields matters.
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
            if request.finish_reason == "length":
                self.num_cut_answers += 1
                self.num_broken_answers += request.grammar_bytes > 0
            self._write(pending, answer)
        self.num_new_tokens += len(request.new_token_ids)

    def _write_error(self, pending: _PendingRow, problem: object) -> None:
        self._write(pending, {"error": f"Row {pending.row.number}: {problem}"})

    def _write(self, pending: _PendingRow, outcome: dict[str, Any]) -> None:
        if self._keeps_columns:
            outcome["columns"] = pending.row.columns
        self.results.add(pending.position, pending.row.id, outcome)


def _share_done(request: GenerationRequest) -> float:
    """Return how far a request has got, if its answer is going to be of the longest."""
    return min(1, request.num_computed / request.max_num_tokens)
