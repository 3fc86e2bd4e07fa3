"""A job's draft model: checked against the main model, planned resident, and loaded beside it."""

import filecmp
from dataclasses import dataclass, replace
from typing import Self

from outsize.checkpoint.quantizer.cache_budget import CODE_BYTES
from outsize.checkpoint.quantizer.on_load import RoundingFiles
from outsize.errors import InputError
from outsize.inference.model_runner import DeviceContext, ModelRunner
from outsize.inference.speculative.draft_proposer import MAX_TIPS, DraftProposer
from outsize.inference.startup.bundle import ModelBundle, open_model
from outsize.inference.startup.overheads import model_object_bytes
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.traces import ModelTraces
from outsize.inference.startup.workload import Workload
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.model.compatibility import ExecutionMode
from outsize.model.model_shapes import model_shapes
from outsize.model.traced_model import TracedModel
from outsize.options import Options
from outsize.planner.inputs import UNLIMITED_BYTES, InferenceJob, MemoryUsage, Overheads
from outsize.planner.plan import Plan
from outsize.planner.planner import plan_batch

_CHUNK_TOKENS = 128  # enough for the paths to all the leaves of a draft tree
_MAX_SEQUENCES = 8
_CACHE_SHARE = 0.5  # of the draft's weights, that its caches may take
_TREE_STEP_COST = 1.6  # of a step through a tree, relative to one token's
# The sizes of one model family may differ by padding, and by a few special tokens.
_VOCABULARY_TOLERANCE = 0.01
_COMPARED_TOKENS = 1000


@dataclass(frozen=True)
class DraftModel:
    """A small model that proposes tokens, on the main model's device and in its dtype."""

    bundle: ModelBundle
    options: Options
    traces: ModelTraces
    rounds_on_load: bool
    """Whether its weights are rounded to int8 as they are loaded."""

    @classmethod
    def open(cls, target: Setup) -> Self:
        """Open and trace the model that --draft names, and refuse one that cannot serve."""
        environment = target.environment
        dtype = target.traced_model.dtype
        options = Options(
            scratch=target.options.scratch,
            download_dir=target.options.download_dir,
            random_weights=target.options.random_weights,
        )
        bundle = open_model(
            target.options.draft,
            options,
            target.reporter,
            planning_only=target.planning_only,
            is_elsewhere=True,
            loads_text=False,
        )
        traces = ModelTraces.trace(bundle, environment, options, dtype, target.reporter)
        plain = traces.variants.traced_model("none")
        _require_chunking(target.traced_model)
        _require_chunking(plain)
        _require_same_vocabulary(bundle, plain, target)

        # It drafts as well in int8, and more of the main model then stays resident.
        has_int8_kernels = (environment.hardware.kernels or "").startswith("avx")
        gains_from_int8 = has_int8_kernels and dtype.itemsize == 2 and not environment.gpu_info
        rounds_on_load = gains_from_int8 and not traces.variants.formats("none")
        return cls(bundle, options, traces, rounds_on_load)

    def _traced_model(self) -> TracedModel:
        if self.rounds_on_load:
            return self.traces.rounded_on_load()
        return self.traces.variants.traced_model("none")

    def plan(self, target: Setup, workload: Workload) -> Plan:
        """Plan it wholly resident, for as many sequences as `_CACHE_SHARE` allows."""
        traced_model = self._traced_model()
        context_tokens = min(workload.context_tokens, self.bundle.max_context)
        chunk_sizes = range(_CHUNK_TOKENS, _CHUNK_TOKENS + 1)
        shapes = model_shapes(traced_model, context_tokens, chunk_sizes, self.options)

        cache_bytes = shapes.sequence_cache_bytes
        if shapes.is_paged:
            cache_bytes += shapes.kv_bytes_per_token * context_tokens
        num_affordable = int(_CACHE_SHARE * shapes.weights_bytes / max(1, cache_bytes))
        job = InferenceJob(
            context_tokens=context_tokens,
            prompt_tokens=context_tokens,
            batch=max(1, min(workload.rows, _MAX_SEQUENCES, num_affordable)),
            snapshots=not traced_model.verifies_trees,  # Its draft tokens run on a copy.
        )
        overheads = Overheads(
            runtime_bytes=model_object_bytes(traced_model) + CODE_BYTES,
            workspace_bytes=MAX_TIPS * shapes.sequence_bytes,
        )
        vram = (UNLIMITED_BYTES,) if target.environment.gpu_info else ()
        plan = plan_batch(
            replace(shapes, layer_major=False),
            job,
            target.environment.hardware,
            overheads,
            MemoryUsage(UNLIMITED_BYTES, vram),
        )
        return replace(
            plan,
            download_bytes=self.bundle.download_bytes(),
            tokens_per_second=plan.tokens_per_second / _TREE_STEP_COST,
        )

    def download(self) -> None:
        """Make its weights local."""
        self.traces.download("none")

    def load(self, target: Setup, plan: Plan, device_context: DeviceContext) -> DraftProposer:
        """Load it on this rank alone. `plan` must have the main model's budget."""
        traced_model = self._traced_model()
        files = None
        if self.rounds_on_load and traced_model.sources:
            files = RoundingFiles(traced_model.cached, traced_model.sources)
        alone = replace(device_context, communicator=None)
        runner = ModelRunner(traced_model, plan, self.options, alone, target.reporter, files)
        target_vocabulary = target.traced_model.vocabulary_size
        return DraftProposer(runner, plan, target_vocabulary, traced_model.vocabulary_size)


def _require_chunking(traced_model: TracedModel) -> None:
    if traced_model.mode is ExecutionMode.UNCHUNKED:
        raise InputError(
            f"{traced_model.config.model_type} models cannot go on from a cache by several "
            "tokens, as --draft needs."
        )


def _require_same_vocabulary(bundle: ModelBundle, traced_model: TracedModel, target: Setup) -> None:
    size = traced_model.vocabulary_size
    target_size = target.traced_model.vocabulary_size
    if max(size, target_size) > min(size, target_size) * (1 + _VOCABULARY_TOLERANCE):
        difference: str | None = f"{size:,} tokens, not {target_size:,}"
    else:
        difference = _differing_token(bundle, target.tokenizer)
    if difference:
        raise InputError(
            f"The draft {bundle.source.name} has another vocabulary than "
            f"{target.bundle.source.name} ({difference}). Use a small model of the same family."
        )


def _differing_token(bundle: ModelBundle, target: Tokenizer) -> str | None:
    """Describe a token that the two tokenizers spell differently, if more than a few do."""
    if not target.exists:
        return None
    own_file = bundle.source.path / "tokenizer.json"
    target_file = target.files.folder / "tokenizer.json"
    have_files = own_file.is_file() and target_file.is_file()
    if have_files and filecmp.cmp(own_file, target_file, shallow=False):
        return None
    own = Tokenizer(bundle.source, bundle.config, own=True, random_weights=True)
    if not own.exists:
        return None

    num_tokens = min(len(own.backend), len(target.backend))
    token_ids = list(range(0, num_tokens, max(1, num_tokens // _COMPARED_TOKENS)))
    own_tokens = own.backend.convert_ids_to_tokens(token_ids)
    target_tokens = target.backend.convert_ids_to_tokens(token_ids)
    differences = [
        f"token {token_id} is {ours!r}, not {theirs!r}"
        for token_id, ours, theirs in zip(token_ids, own_tokens, target_tokens, strict=True)
        if ours != theirs
    ]
    return differences[-1] if len(differences) > _VOCABULARY_TOLERANCE * len(token_ids) else None
