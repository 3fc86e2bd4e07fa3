"""Opens a model: its config, its tokenizer and the index of its tensors. No weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from outsize.backend.device import host
from outsize.checkpoint.bundled import BundledSource, open_for_planning
from outsize.checkpoint.resolve import open_source
from outsize.checkpoint.source import FORMATS, CheckpointSource, read_generation_config_file
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError
from outsize.inference.generation_config import banned_ids, eos_token_ids, unapplied_fields
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.model import config as model_config
from outsize.model.adapter import Adapter
from outsize.model.compatibility import ExecutionMode, modes_for
from outsize.model.weight_variants import sample_digest
from outsize.options import Options
from outsize.utils.reporter import Reporter

_UNSTATED_CONTEXT_TOKENS = 1 << 20
_INCIDENTAL_CONFIG_PREFIXES = ("_", "transformers_version")


@dataclass(frozen=True)
class TextAssets:
    """What a model needs to read and write text. Only rank 0 of a generation job loads them."""

    tokenizer: Tokenizer
    sampling: SamplingParams
    """The model's own defaults."""
    sampling_from_json: SamplingParams
    """Those of generation_config.json alone. A batch that began with these goes on with them."""
    eos_ids: frozenset[int]
    banned_ids: frozenset[int]
    """The tokens that the model's generation config rules out."""
    ram_bytes: int
    """What loading them added to this process."""


@dataclass(frozen=True)
class ModelBundle:
    """All that a model's files say, short of the weights' values."""

    name: str | Path
    """The model as the user named it."""
    source: CheckpointSource
    config: PreTrainedConfig
    modes: tuple[ExecutionMode, ...]
    """The ways in which this architecture is known to match transformers, best first."""
    tensors: Mapping[str, StoredTensor]
    """Where each tensor's bytes were when the model was opened, which may be on the hub."""
    was_remote: bool
    """Whether some weights were still on the hub when it was opened."""
    adapter: Adapter | None
    text: TextAssets | None

    @property
    def has_weights(self) -> bool:
        """Return False if the weights are random, or if a plan is made from the config alone."""
        return bool(self.tensors)

    @property
    def is_bundled(self) -> bool:
        """Return whether the config is our own copy of a well-known model's."""
        return isinstance(self.source, BundledSource)

    @property
    def max_context(self) -> int:
        """Return the longest sequence that the model takes."""
        return model_config.context_limit(self.config) or _UNSTATED_CONTEXT_TOKENS

    def index(self, *, afresh: bool = False) -> dict[str, StoredTensor] | None:
        """Return `tensors` with the adapter's. After a download, ask for them `afresh`."""
        if not self.has_weights:
            return None
        tensors = self.source.index() if afresh else self.tensors
        return {**tensors, **(self.adapter.index if self.adapter else {})}

    def download_bytes(self) -> int:
        """Return what is still to be downloaded."""
        return self.source.download_bytes() if self.has_weights else 0

    def identity(self) -> list[Any]:
        """Return what tells this model from another, wherever it lies. The weights must be local.

        Stored results and checkpoints hold a digest of it, so its items and their order are fixed.
        """
        assert self.text
        config = {
            name: value
            for name, value in self.source.config_fields().items()
            if not name.startswith(_INCIDENTAL_CONFIG_PREFIXES)
        }
        weights_digest = sample_digest(self.index(afresh=True) or {})
        identity = [config, self.text.tokenizer.identity(), weights_digest]
        if self.adapter:
            lora = self.adapter.lora
            identity.append(sorted([*lora.modules.items(), *lora.stacks.items()]))
        return identity


def open_model(
    name: str | Path,
    options: Options,
    reporter: Reporter,
    *,
    planning_only: bool = False,
    is_elsewhere: bool = False,
    loads_text: bool = True,
) -> ModelBundle:
    """Find a model, and read its small files.

    With `planning_only`, a config is enough. If the job also `is_elsewhere`, on another machine,
    a well-known model is taken from the catalog without asking the hub.
    """
    if planning_only:
        source = open_for_planning(name, options, reporter, is_elsewhere=is_elsewhere)
    else:
        source = open_source(name, options.download_dir, reporter)
    config = model_config.read_config(source)
    modes = tuple(modes_for(config.model_type))
    fit_context(source.name, config, options)

    tensors = {} if options.random_weights else source.index()
    if not (tensors or options.random_weights or planning_only):
        raise InputError(
            f"{name} has no weights ({FORMATS}). To try it without them, add --random-weights."
        )
    was_remote = bool(tensors) and source.download_bytes() > 0
    text = _load_text_assets(source, config, options, reporter) if loads_text else None
    adapter = None
    if options.adapter:
        adapter = Adapter(open_source(options.adapter, options.download_dir, reporter), config)
    return ModelBundle(name, source, config, modes, tensors, was_remote, adapter, text)


def fit_context(name: str, config: PreTrainedConfig, options: Options) -> None:
    """Refuse a --context that the model cannot take. With random weights, stretch `config`."""
    if not options.context:
        return
    if options.random_weights:
        model_config.stretch_context(config, options.context)
        return
    limit = model_config.context_limit(config)
    if limit and options.context > limit:
        raise InputError(
            f"--context is {options.context:,}, and {name} takes at most {limit:,} tokens."
        )


def _load_text_assets(
    source: CheckpointSource, config: PreTrainedConfig, options: Options, reporter: Reporter
) -> TextAssets:
    bytes_before = host.private_bytes()
    tokenizer_source = source
    if options.tokenizer:
        tokenizer_source = open_source(options.tokenizer, options.download_dir, reporter)
    tokenizer = Tokenizer(
        tokenizer_source,
        config,
        own=tokenizer_source is source,
        random_weights=options.random_weights,
    )
    if options.chat_template:
        tokenizer.replace_template(Path(options.chat_template).expanduser())
    generation_config = source.generation_config()
    json_config = read_generation_config_file(source.path)
    vocabulary_size = config.get_text_config(decoder=True).vocab_size
    try:
        sampling = SamplingParams.from_generation_config(generation_config)
        sampling_from_json = SamplingParams.from_generation_config(json_config)
        eos_ids = eos_token_ids(generation_config, config, tokenizer)
        banned = banned_ids(generation_config, eos_ids, vocabulary_size)
    except (InputError, TypeError) as error:
        where = f"The generation config of {source.name}"
        if json_config:
            where = str(source.path / "generation_config.json")
        raise InputError(f"{where} is not valid: {error}") from None
    if unapplied := unapplied_fields(generation_config):
        reporter.warn(
            f"{source.name} asks for {', '.join(unapplied)}, which outsize does not apply."
        )
    host.trim_heap()
    ram_bytes = host.private_bytes() - bytes_before
    return TextAssets(tokenizer, sampling, sampling_from_json, eos_ids, banned, ram_bytes)
