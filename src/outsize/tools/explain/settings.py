"""Reads a job's settings from the flags, keyword arguments, JSON and constants in its log."""

import re
from collections.abc import Mapping, Sequence

from outsize.tools.explain.excerpt import Excerpt

# The keys that engines use for each setting, from the most telling. Dashes and case do not matter.
_NUMBER_KEYS = {
    "batch_size": (
        "gpu_batch_size",
        "per_device_train_batch_size",
        "train_micro_batch_size_per_gpu",
        "micro_batch_size",
        "batch_size",
    ),
    "seq_len": (
        "prompt_len",
        "max_seq_length",
        "max_seq_len",
        "max_model_len",
        "model_max_length",
        "seq_length",
        "seq_len",
        "cutoff_len",
        "block_size",
        "max_length",
        "max_len",
        "n_ctx",
        "ctx_size",
        "num_ctx",
        "context_length",
    ),
    "new_tokens": ("gen_len", "max_new_tokens"),
    "step_tokens": ("max_num_batched_tokens", "max_batch_prefill_tokens", "max_batch_tokens"),
    "sequences": ("max_num_seqs",),
    "micro_batches": ("num_gpu_batches",),
    "tensor_ranks": (
        "tensor_parallel_size",
        "tensor_model_parallel_size",
        "model_parallel_size",
        "model_parallel",
        "tp_size",
        "num_shard",
        "tp",
    ),
    "stages": ("pipeline_parallel_size",),
    "local_ranks": ("nproc_per_node", "num_gpus", "num_processes", "devices"),
    "world_size": ("world_size",),
    "hosts": ("nnodes", "num_nodes"),
    "lora_rank": ("lora_rank", "lora_r"),
    "utilization": ("gpu_memory_utilization", "mem_fraction_static"),
    "heavy_hitter_ratio": ("hh_ratio",),
    "port": ("default_port", "port"),
}
_WORD_KEYS = {
    "model": (
        "model_name_or_path",
        "model_id",
        "model_path",
        "model_name",
        "base_model",
        "pretrain",
        "model",
        "checkpoint_dir",
        "checkpoint_folder",
        "model_tag",
        "serve",
    ),
    "dtype": ("torch_dtype", "dtype", "precision"),
    "quantization": ("quantization", "quantize"),
}
_UNSET_WORDS = ("none", "null", "auto", "true", "false")

# A `block_size` up to this is a page of vLLM's cache, and not the length of a sequence.
_MAX_KV_BLOCK_TOKENS = 64


def _compile_setting(keys_by_setting: Mapping[str, Sequence[str]], rest: str) -> re.Pattern[str]:
    """Return a pattern for any of the keys, as a whole word in the group `key`, and then `rest`."""
    keys = {key for keys in keys_by_setting.values() for key in keys}
    longest_first = sorted(keys, key=len, reverse=True)
    any_key = "|".join(longest_first).replace("_", "[-_ ]")
    return re.compile(rf"(?<!\w)(?<!\w-)(?P<key>{any_key}){rest}", re.IGNORECASE)


_NUMBER_SETTING = _compile_setting(
    _NUMBER_KEYS,
    r"""["']?\s*(?:[=:]|\.{3,})?\s*["']?"""  # Megatron's tables lead to a value with dots.
    r"(?P<value>\d{1,9}(?:\.\d{1,4})?)(?![\w/])",
)
_WORD_SETTING = _compile_setting(
    _WORD_KEYS,
    r"""(?P<separator>["']?\s*[=:]\s*|\s+)(?:PosixPath\()?["']?"""
    # A value can have dashes inside it, but cannot start like a flag.
    r"(?P<value>(?:[\w/.~]|(?<=\w)-(?!-)|(?<=\w)--(?=\w)){1,200})",
)


class LoggedSettings:
    """A job's settings. Where a log has several runs, they are those of the run that failed."""

    def __init__(self, excerpt: Excerpt) -> None:
        # Later entries replace earlier ones. So a key has its last value before the failure or, if
        # there is none, its first value after it.
        before = _find_settings(excerpt.text_before)
        after = _find_settings(excerpt.text_after)
        self._values = dict([*reversed(after), *before])

    def count(self, setting: str) -> int | None:
        """Return an integer setting. 0 counts as unset, since engines write that for one."""
        return int(self.number(setting) or 0) or None

    def number(self, setting: str) -> float | None:
        """Return a numeric setting, by the most telling key that the log has for it."""
        for key in _NUMBER_KEYS[setting]:
            if key in self._values:
                value = float(self._values[key])
                if key != "block_size" or value > _MAX_KV_BLOCK_TOKENS:
                    return value
        return None

    def words(self, setting: str) -> list[str]:
        """Return all the values that the log has for a setting, from the most telling."""
        values = [self._values[key] for key in _WORD_KEYS[setting] if key in self._values]
        return [value for value in values if value.lower() not in _UNSET_WORDS]


def _find_settings(text: str) -> list[tuple[str, str]]:
    """Return each key that `text` sets, in its usual spelling, and the value."""
    matches = list(_NUMBER_SETTING.finditer(text))
    matches += filter(_is_assignment, _WORD_SETTING.finditer(text))
    return [(re.sub("[- ]", "_", match["key"].lower()), match["value"]) for match in matches]


def _is_assignment(match: re.Match[str]) -> bool:
    """Tell `--model x` and `model='x'` from prose, and from code such as `model = load(...)`."""
    text = match.string
    key = match["key"]
    value = match["value"]
    is_call = text.startswith("(", match.end())
    is_attribute = re.match(r"(self|args|config|cls)\b", value)
    if is_call or is_attribute or not re.search("[A-Za-z]", value):
        return False

    if match["separator"].isspace():
        is_flag = text.endswith("--", 0, match.start())
        return is_flag or (key == "serve" and text.endswith("vllm ", 0, match.start()))
    if key.lower() not in ("model", "serve"):
        return True
    # Code assigns to these keys too, so the value must look like a model's name.
    is_quoted = text[match.start("value") - 1] in "\"'"
    return is_quoted or bool(re.search(r"\d|/", value))
