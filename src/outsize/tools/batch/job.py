"""One run over an input: a first reading to plan from, and a second to answer."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from outsize.errors import InputError, OutsizeError
from outsize.inference.generation_request import GenerationRequest
from outsize.inference.loaded_model import LoadedModel
from outsize.inference.request_factory import make_request
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.tools.batch.results import ResultsFile, digest
from outsize.tools.batch.rows import BatchRow
from outsize.utils.reporter import Advance

_BYTES_PER_CHARACTER = 12  # of a record, while it is read and parsed


class BatchJob:
    """`read_rows` gives the rows afresh each time. Those that `results` has already are passed over."""

    def __init__(
        self,
        setup: Setup,
        read_rows: Callable[[], Iterable[BatchRow]],
        results: ResultsFile,
        raw: bool,
        settings: dict[str, Any],
    ) -> None:
        self._setup, self._read_rows, self._results = setup, read_rows, results
        self._raw, self._settings = raw, settings
        self._input_digest, self._longest_row = "", 0
        self.num_rows = self.new_tokens = 0

    def _rows(self) -> Iterator[tuple[int, BatchRow, GenerationRequest | str]]:
        """Each row that is left, with its place and its request or problem."""
        hasher, setup = hashlib.sha256(), self._setup
        for place, row in enumerate(self._read_rows(), 1):
            text = json.dumps([row.id, row.prompt, row.raw, row.settings], sort_keys=True)
            hasher.update(text.encode())
            self.num_rows, self._longest_row = (
                max(self.num_rows, place),
                max(self._longest_row, len(text)),
            )
            if place not in self._results:
                try:
                    sampling = setup.text.sampling.overridden(self._settings | row.settings)
                    request = row.problem or make_request(
                        setup, row.prompt, sampling, raw=self._raw or row.raw
                    )
                except InputError as error:
                    request = str(error)
                yield place, row, request
        if self._input_digest not in ("", hasher.hexdigest()[:8]):
            raise OutsizeError("The input changed while it was being answered.")
        self._input_digest = hasher.hexdigest()[:8]

    def _settings_digest(self) -> str:
        """Of what changes answers, left out where it has its default, so that a later option changes no digest."""
        options, plain = self._setup.options, asdict(SamplingParams())
        sampling = asdict(self._setup.text.sampling.overridden(self._settings))
        chosen = {name: value for name, value in sampling.items() if value != plain[name]}
        chosen |= {"raw": self._raw, "context": options.context, "int8": options.kv_dtype == "int8"}
        chosen |= {
            "dtype": options.dtype != "auto" and options.dtype,
            "keep": options.kept_tokens(10**6),
        }
        chosen |= {"quantize": options.quantizes and options.quantize}
        return digest(
            {
                name: value
                for name, value in chosen.items()
                if value is not None and value is not False
            }
        )

    def survey(self) -> Workload:
        """Reads the whole input, and refuses results that it did not make. The workload is of the rows left."""
        answers = (answer for _, _, answer in self._rows() if isinstance(answer, GenerationRequest))
        workload = Workload.of((answer.prompt_tokens, answer.max_new_tokens) for answer in answers)
        self._results.check(self._input_digest, self._settings_digest())
        return replace(workload, held_bytes=self._longest_row * _BYTES_PER_CHARACTER)

    def begin(self) -> None:
        """Needs the model's files."""
        self._results.begin(
            self._input_digest, self._settings_digest(), digest(self._setup.bundle.identity())
        )

    def run(self, model: LoadedModel | None, advance: Advance) -> None:
        """With no model, only rows with problems are left. `advance` counts rows, and parts of them."""
        running: dict[GenerationRequest, tuple[int, BatchRow]] = {}
        ended = shown = 0.0

        def requests() -> Iterator[GenerationRequest]:
            for place, row, request in self._rows():
                if isinstance(request, str):
                    self._results.add(place, row.id, {"error": f"Row {row.number}: {request}"})
                    continue
                if not model or request.max_num_tokens >= model.plan.context_tokens:
                    raise OutsizeError("The input changed while it was being answered.")
                running[request] = place, replace(row, prompt=None)
                yield request

        def show_progress() -> None:
            nonlocal shown
            done = ended + sum(
                min(1, answer.num_computed / answer.max_num_tokens) for answer in running
            )
            advance(done - shown)
            shown = done

        steps = model.run_all(requests()) if model else [[] for _ in requests()]
        for outputs in steps:
            for answer in (output.request for output in outputs if output.is_last):
                assert isinstance(answer, GenerationRequest)
                place, row = running.pop(answer)
                self._write_result(place, row, answer)
                ended += 1
            show_progress()

    def _write_result(self, place: int, row: BatchRow, answer: GenerationRequest) -> None:
        if answer.error:
            outcome: dict[str, Any] = {"error": f"Row {row.number}: {answer.error}"}
        else:
            outcome = {
                "text": answer.text,
                "token_ids": answer.new_token_ids,
                "finish_reason": answer.finish_reason,
            }
        self._results.add(place, row.id, outcome)
        self.new_tokens += len(answer.new_token_ids)
