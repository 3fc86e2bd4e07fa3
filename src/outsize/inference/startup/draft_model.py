"""The draft model of a job: checked against its model, planned wholly resident, and loaded beside it."""

import filecmp
from dataclasses import replace

from outsize.checkpoint.quantizer.cache_budget import CODE_BYTES
from outsize.checkpoint.quantizer.on_load import UNWRITTEN_CACHE
from outsize.checkpoint.quantizer.scheme import QuantScheme
from outsize.errors import InputError
from outsize.inference.model_runner import DeviceContext, ModelRunner
from outsize.inference.speculative.draft_proposer import MAX_TIPS, DraftProposer
from outsize.inference.startup.basis import Basis
from outsize.inference.startup.workload import Workload, model_object_bytes
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.model.compatibility import ExecutionMode
from outsize.model.traced_model import TracedModel
from outsize.options import Options
from outsize.planner.inputs import InferenceJob, MemoryUsage, Overheads
from outsize.planner.plan import Plan
from outsize.planner.planner import plan_batch

_CHUNK_TOKENS = 128  # holds the way to every tip
_MAX_LANES, _CACHE_SHARE = 8, 0.5
_STEP_COST = 1.6  # of a step through a tree, beside one token's
_AMPLE_BYTES = 1 << 60
_PADDING_SHARE, _SAMPLED_TOKENS = (
    0.01,
    1000,
)  # sizes of one model may differ by padding, and by a few special tokens


class DraftModel:
    def __init__(self, target: Basis, planning_only: bool) -> None:
        asked = target.options
        options = Options(
            device="cuda" if target.card else "cpu",
            dtype=str(target.traced_model.dtype).removeprefix("torch."),
            scratch=asked.scratch,
            download_dir=asked.download_dir,
            random_weights=asked.random_weights,
        )
        self._target, self._basis = (
            target,
            Basis(
                asked.draft,
                options,
                target.reporter,
                planning_only=planning_only,
                reads_text=False,
                machine=target.machine,
                beside=target,
            ),
        )
        for basis in (target, self._basis):
            if basis.traced_model.mode is ExecutionMode.UNCHUNKED:
                raise InputError(
                    f"{basis.config.model_type} models cannot go on from a cache by several tokens, as --draft needs."
                )
        self._check_vocabulary()
        target.note_startup_peak()

    def _traced_model(self) -> TracedModel:
        """In int8 where the CPU multiplies that faster. It guesses as well, and more of the model stays resident."""
        basis = self._basis
        has_bytes = (basis.hardware.kernels or "").startswith(
            "avx"
        ) and basis.traced_model.dtype.itemsize == 2
        if basis.card or not has_bytes or basis.storage.formats("none"):
            return basis.traced_model
        return basis.traced_model.quantized(QuantScheme.asked("int8"), UNWRITTEN_CACHE)

    def _check_vocabulary(self) -> None:
        target, own = self._target, self._basis
        sizes = [basis.traced_model.vocabulary_size for basis in (own, target)]
        difference = (
            f"{sizes[0]:,} tokens, not {sizes[1]:,}"
            if max(sizes) > min(sizes) * (1 + _PADDING_SHARE)
            else ""
        )
        if difference := difference or self._other_token():
            raise InputError(
                f"The draft {own.source.name} has another vocabulary than {target.source.name} ({difference}). "
                "Use a small model of the same family."
            )

    def _other_token(self) -> str:
        theirs, source = self._target.tokenizer, self._basis.source
        files = [folder / "tokenizer.json" for folder in (source.path, theirs.files.folder)]
        if not theirs.exists or (
            all(file.is_file() for file in files) and filecmp.cmp(files[0], files[1], False)
        ):
            return ""
        if not (own := Tokenizer(source, self._basis.config, own=True, random_weights=True)).exists:
            return ""
        count = min(len(own.backend), len(theirs.backend))
        ids = list(range(0, count, max(1, count // _SAMPLED_TOKENS)))
        tokens = zip(
            ids, *(each.backend.convert_ids_to_tokens(ids) for each in (own, theirs)), strict=True
        )
        wrong = [
            f"token {number} is {ours!r}, not {other!r}"
            for number, ours, other in tokens
            if ours != other
        ]
        return wrong[-1] if len(wrong) > _PADDING_SHARE * len(ids) else ""

    def plan(self, workload: Workload) -> Plan:
        """It follows several answers at once only while their caches take less than half of what its weights do."""
        basis, traced_model = self._basis, self._traced_model()
        context = min(workload.context_tokens, basis.longest_context)
        shapes = traced_model.shapes(
            context, range(_CHUNK_TOKENS, _CHUNK_TOKENS + 1), basis.options
        )
        sequence_bytes = shapes.hf_cache_bytes or shapes.kv_bytes_per_token * context
        lanes = max(
            1,
            min(
                workload.rows,
                _MAX_LANES,
                int(_CACHE_SHARE * shapes.weights_bytes / max(1, sequence_bytes)),
            ),
        )
        job = InferenceJob(
            context, context, batch=lanes, snapshots=traced_model.mode is not ExecutionMode.PACKED
        )
        overheads = Overheads(
            model_object_bytes(traced_model) + CODE_BYTES, MAX_TIPS * shapes.sequence_bytes
        )
        hardware, ample = (
            self._target.hardware,
            MemoryUsage(_AMPLE_BYTES, (_AMPLE_BYTES,) * bool(basis.card)),
        )
        plan = plan_batch(replace(shapes, layer_major=False), job, hardware, overheads, ample)
        return replace(
            plan,
            download_bytes=basis.download_bytes(),
            tokens_per_second=plan.tokens_per_second / _STEP_COST,
        )

    def download(self) -> None:
        self._basis.download()

    def start(self, plan: Plan, device_context: DeviceContext) -> DraftProposer:
        """`plan` has the budget of the job's own rank."""
        basis = self._basis
        runner = ModelRunner(
            self._traced_model(),
            plan,
            basis.options,
            replace(device_context, links=None),
            basis.reporter,
        )
        return DraftProposer(
            runner,
            plan,
            self._target.traced_model.vocabulary_size,
            basis.traced_model.vocabulary_size,
        )
