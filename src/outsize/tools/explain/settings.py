"""A job's settings, as flags, keyword arguments, JSON or constants in its log."""

import re

from outsize.tools.explain.excerpt import Excerpt

# Each setting's spellings, from the most telling. Dashes and case do not matter.
_COUNTS = {
    "rows": "gpu_batch_size per_device_train_batch_size train_micro_batch_size_per_gpu micro_batch_size batch_size",
    "seq_len": "prompt_len max_seq_length max_seq_len max_model_len model_max_length seq_length seq_len cutoff_len"
    " block_size max_length max_len n_ctx ctx_size context_length",
    "new_tokens": "gen_len max_new_tokens",
    "step_tokens": "max_num_batched_tokens max_batch_prefill_tokens max_batch_tokens",
    "sequences": "max_num_seqs",
    "micro_batches": "num_gpu_batches",
    "split": "tensor_parallel_size tensor_model_parallel_size model_parallel_size model_parallel tp_size num_shard tp",
    "stages": "pipeline_parallel_size",
    "local_ranks": "nproc_per_node num_gpus num_processes devices",
    "world": "world_size",
    "hosts": "nnodes num_nodes",
    "lora": "lora_rank lora_r",
    "utilization": "gpu_memory_utilization mem_fraction_static",
    "hh_ratio": "hh_ratio",
    "port": "default_port port",
}
_WORDS = {
    "model": "model_name_or_path model_id model_path model_name base_model pretrain model checkpoint_dir"
    " checkpoint_folder model_tag serve",
    "dtype": "torch_dtype dtype precision",
    "quantization": "quantization quantize",
}
_NOT_NAMES = ("none", "null", "auto", "true", "false")


def _pattern(settings: dict[str, str], value: str) -> re.Pattern[str]:
    keys = sorted(
        {key for spellings in settings.values() for key in spellings.split()}, key=len, reverse=True
    )
    return re.compile(
        rf"(?<!\w)(?<!\w-)({'|'.join(keys).replace('_', '[-_ ]')}){value}", re.IGNORECASE
    )


_COUNT = _pattern(_COUNTS, r"""["']?\s*(?:[=:]|\.{3,})?\s*["']?(\d{1,9}(?:\.\d{1,4})?)(?![\w/])""")
_WORD = _pattern(
    _WORDS,
    r"""(["']?\s*[=:]\s*|\s+)(?:PosixPath\()?["']?((?:[\w/.~]|(?<=\w)-(?!-)|(?<=\w)--(?=\w)){1,200})""",
)


class LoggedSettings:
    """Where a log has several runs, the values are those of the run that failed."""

    def __init__(self, excerpt: Excerpt) -> None:
        self._values: dict[str, str] = {}
        for text, order in ((excerpt.later_text, -1), (excerpt.earlier_text, 1)):
            pairs = _COUNT.findall(text) + [
                (m[1], m[3]) for m in _WORD.finditer(text) if _is_assigned(m)
            ]
            self._values |= {
                re.sub("[- ]", "_", key.lower()): value for key, value in pairs[::order]
            }

    def count(self, name: str) -> int | None:
        """Engines write 0 for a count that is not set."""
        return int(self.number(name) or 0) or None

    def number(self, name: str) -> float | None:
        values = [
            float(self._values[key])
            for key in _COUNTS[name].split()
            if key in self._values and self._means(key)
        ]
        return values[0] if values else None

    def words(self, name: str) -> list[str]:
        values = (self._values.get(key) for key in _WORDS[name].split())
        return [value for value in values if value and value.lower() not in _NOT_NAMES]

    def _means(self, key: str) -> bool:
        """vLLM's `block_size` is a page of its cache, not a sequence."""
        return key != "block_size" or float(self._values[key]) > 64


def _is_assigned(match: re.Match[str]) -> bool:
    """`--model x` and `model='x'` are. Prose and `model = load(...)` in a traceback are not."""
    text, start, joint = match.string, match.start(), match[2]
    if text[match.end() : match.end() + 1] == "(" or re.match(
        r"(self|args|config|cls)\b", match[3]
    ):
        return False
    if not re.search("[A-Za-z]", match[3]):
        return False
    if joint.isspace():
        return text[max(0, start - 2) : start] == "--" or (
            match[1] == "serve" and text.endswith("vllm ", 0, start)
        )
    is_quoted = text[match.start(3) - 1] in "\"'"
    return (
        is_quoted
        or match[1].lower() not in ("model", "serve")
        or bool(re.search(r"\d|/", match[3]))
    )
