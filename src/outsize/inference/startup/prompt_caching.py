"""Checks that --prompt-cache can serve a job, and opens it for a loaded model."""

import json
import os
from importlib.metadata import version

from outsize.checkpoint.prompt_cache_dir import PromptCacheDir
from outsize.checkpoint.stored_tensor import files_of
from outsize.errors import InputError
from outsize.inference.kv_cache.prompt_cache import PromptCache
from outsize.inference.model_runner import ModelRunner
from outsize.inference.startup.setup import Setup
from outsize.model.compatibility import ExecutionMode


def require_prompt_cache_applies(setup: Setup) -> None:
    """Refuse --prompt-cache for a job whose prefixes cannot be kept."""
    traced_model = setup.traced_model
    reason = None
    if traced_model.mode is not ExecutionMode.PACKED:
        reason = f"{traced_model.config.model_type} models keep a cache of their own"
    elif traced_model.depends_on_length:
        reason = "this model's RoPE makes a token's keys depend on the tokens after it"
    elif setup.options.evicts:
        reason = "--kv-keep makes what is cached depend on the whole prompt"
    elif (setup.options.ranks or 1) > 1:
        reason = "it works on one rank only"
    if reason:
        raise InputError(f"--prompt-cache cannot be used, since {reason}.")


def open_prompt_cache(setup: Setup, runner: ModelRunner) -> PromptCache | None:
    """Return the prompt cache that the options ask for, if any."""
    contents = runner.cache_contents()
    if not setup.prompt_cache_bytes or contents is None:
        return None
    weight_files = sorted(files_of((setup.bundle.index(afresh=True) or {}).values()))
    identity = {
        "model": setup.bundle.identity(),
        # The model's own identity only samples its weights.
        "files": [(status.st_size, status.st_mtime_ns) for status in map(os.stat, weight_files)],
        "options": [setup.options.quantize, setup.options.random_weights],
        "dtype": setup.traced_model.dtype,
        # A window is left out, since a short context has none, and its keys are the same.
        "layers": [shape._replace(window=None) for shape in contents.kv_cache.shapes.values()],
        "slots": list(contents.slot_cache.shapes.items()),
        "code": [version("outsize"), version("transformers")],
    }
    return PromptCache(
        PromptCacheDir(setup.environment.scratch),
        contents,
        json.dumps(identity, sort_keys=True, default=str).encode(),
        setup.prompt_cache_bytes,
        setup.reporter,
    )
