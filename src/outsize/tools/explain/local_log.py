"""Reads the figures that llama.cpp, Ollama, LM Studio and MLX log as they load a model.

A server's log has many loads, so each figure is the last one before the failure.
"""

import re
import tomllib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from outsize.planner.catalog.dimensions import Dimensions
from outsize.tools.explain.excerpt import Excerpt
from outsize.tools.explain.figures import to_bytes

_SIZE = r"(?P<number>\d{1,15}(?:\.\d+)?) ?(?P<unit>[KMGT]i?B)"
_COUNT = r"""["']?[ =:]+["']?(?P<number>\d{1,9})\b"""

# The lines after a failure that still belong to it.
_FOLLOWING_CHARACTERS = 2000

_MODEL_NAMES = (
    r"ollama (?:run|pull) ([\w./][\w./:-]{0,200})",
    r"""(?:\s-m|--model|\s-hf|loading model|meta data with .{0,50} from)[ =]["']?"""
    r"([\w./~][\w./:\\-]{0,200}(?:\.gguf|GGUF(?::\w+)?))",
    r"""(?i)\bmodel["']?\s?[=:]\s?["']?([a-z][\w./-]{1,200}:[\w.-]{1,50})""",
    r"(?m)^Loading (?:model:? )?([\w.][\w./]{0,100}-[\w./-]{1,100})",
)
_BILLIONS = re.compile(r"(?i)(?<![a-z\d.])(?:(\d{1,2})x)?(\d{1,4}(?:\.\d+)?)b(?![a-z\d])")
_BITS = re.compile(r"(?i)(?<![a-z\d])(?:[it]?q(\d)_|(\d)-?bit|(?:bf|fp|f)(16)\b)")

# Scales add about this much to each quantized weight, and most downloads have 4 bits.
_SCALE_BITS = 0.8
_TYPICAL_BITS = 4

# What a token takes in the KV cache of a typical model, such as Llama 3.1 8B.
_TYPICAL_KV_TOKEN_BYTES = 128 * 1024


@dataclass(frozen=True)
class LocalLog:
    """The log of an engine that runs on a desktop. A figure that it lacks is None."""

    excerpt: Excerpt
    model_name: str | None
    model: Dimensions | None

    @cached_property
    def context_tokens(self) -> int | None:
        """The tokens that the KV cache holds, over all the parallel sequences."""
        if total := self._count("n_ctx|--ctx-size|KvSize| -c"):
            return total
        each = self._count("num_ctx") or self._count("(?:OLLAMA_)?context[-_ ]?length")
        return each * self.num_sequences if each else None

    @cached_property
    def num_sequences(self) -> int:
        """How many requests the server runs at once."""
        return self._count("--parallel| -np|OLLAMA_NUM_PARALLEL|Parallel") or 1

    @cached_property
    def prompt_tokens(self) -> int | None:
        """The length of the last prompt."""
        progress = self._count(r"Prompt processing progress: \d+/", value=r"(?P<number>\d{1,9})")
        return progress or self._count("(?:prompt|input)[_ ]tokens|n_prompt_tokens")

    @cached_property
    def step_tokens(self) -> int | None:
        """The most tokens in a forward step."""
        return self._count("n_ubatch|--ubatch-size| -ub") or self._count("num_batch|BatchSize")

    @cached_property
    def has_flash_attention(self) -> bool | None:
        """Whether llama.cpp's attention builds no matrix of scores."""
        pattern = r"flash[_ ]?att(?:n|ention)(?: was auto, set to|\W{1,12})\s?(?P<value>\w+)"
        match = self._last(pattern)
        value = match["value"].lower() if match else None
        if value in ("0", "false", "disabled", "off"):
            return False
        return True if value in ("1", "true", "enabled", "on") else None

    @cached_property
    def num_heads(self) -> int | None:
        """The model's attention heads."""
        stated = self._count(r"n_head|head_count u32")
        return stated or (self.model.heads if self.model else None)

    @cached_property
    def weights_bytes(self) -> int | None:
        """The size of the weights, as the log states it or as the model's name suggests."""
        stated = self._size(r"(?:file|model) size += ", r'memory\.weights\.total="')
        stated = stated or self._sum_over_devices(r"(?:model|tensors: +\w+) buffer size += +")
        stated = stated or self._sum_over_devices(r'"model weights" device=\w+ size="')
        pulled = self._sizes(r"pulling \w{12}.{0,200}?")
        return stated or max(pulled, default=None) or self._weights_bytes_by_name()

    @cached_property
    def kv_bytes(self) -> int | None:
        """The size of the KV cache, if the log states it."""
        stated = self._sum_over_devices(r"KV buffer size += +")
        stated = stated or self._sum_over_devices(r'"kv cache" device=\w+ size="')
        return stated or self._size(r"kv self size += +", r'memory\.required\.kv="')

    @cached_property
    def likely_kv_bytes(self) -> int | None:
        """The size of the KV cache, as stated or else as the context suggests."""
        if self.kv_bytes or not self.context_tokens:
            return self.kv_bytes
        if self.model:
            return self.model.kv_bytes(self.context_tokens, value_bytes=2)
        return self.context_tokens * _TYPICAL_KV_TOKEN_BYTES

    @cached_property
    def needed_bytes(self) -> int | None:
        """What an engine that refused to load the model expected it to take."""
        return self._size(r"system memory \(", r"requires approximately ", r'requested="')

    @cached_property
    def available_bytes(self) -> int | None:
        """The RAM that such an engine found free."""
        return self._size(r"than is available \(", r'requested="[^"]+" available="')

    @cached_property
    def ram_bytes(self) -> int | None:
        """The size of the host's RAM."""
        return self._size(
            r'"system memory" total="', r'ram_capacity": ?"', r'available=\S+ total="'
        )

    @cached_property
    def vram_bytes(self) -> int | None:
        """The size of a GPU's memory."""
        return self._size(
            r'"inference compute".{0,400}? total="',
            r"Device \d+: .{0,200}?VRAM: ",
            r"recommendedMaxWorkingSetSize += +",
        )

    @cached_property
    def free_vram_bytes(self) -> int | None:
        """What was free on that GPU before the model was loaded."""
        return self._size(r"using device .{0,200}? - ", r'memory\.available="\[?')

    def _weights_bytes_by_name(self) -> int | None:
        name = (self.model_name or "").rpartition("/")[2]
        parameters = self.model.parameters if self.model else _parameters_by_name(name)
        if not parameters:
            return None
        match = _BITS.search(name) or _BITS.search(
            self.excerpt.text_before[-_FOLLOWING_CHARACTERS:]
        )
        bits = int(match[match.lastindex or 0]) if match else _TYPICAL_BITS
        return int(parameters * (bits + _SCALE_BITS) / 8)

    def _matches(self, pattern: str) -> list[re.Match[str]]:
        text = f"{self.excerpt.text_before}\n{self.excerpt.text_after[:_FOLLOWING_CHARACTERS]}"
        return list(re.finditer(pattern, text, re.IGNORECASE))

    def _last(self, pattern: str) -> re.Match[str] | None:
        matches = self._matches(pattern)
        return matches[-1] if matches else None

    def _count(self, keys: str, value: str = _COUNT) -> int | None:
        match = self._last(rf"(?:{keys}){value}")
        return (int(match["number"]) or None) if match else None

    def _sizes(self, lead: str) -> list[int]:
        matches = self._matches(lead + _SIZE)
        return [to_bytes(match["number"], match["unit"].lower()) for match in matches]

    def _size(self, *leads: str) -> int | None:
        """Return the last size after the first of `leads` that the log has."""
        return next((sizes[-1] for sizes in map(self._sizes, leads) if sizes), None)

    def _sum_over_devices(self, lead: str) -> int:
        """Add up the last size of each device, which is named in or just before `lead`."""
        sizes = {
            match["label"]: to_bytes(match["number"], match["unit"].lower())
            for match in self._matches(rf"(?P<label>(?:\b\w{{1,20}} )?{lead}){_SIZE}")
        }
        return sum({label.rstrip(): size for label, size in sizes.items()}.values())


def find_local_model_name(excerpt: Excerpt) -> str | None:
    """Return the model as these engines name it: by a GGUF file, a repository or Ollama's tag."""
    for pattern in _MODEL_NAMES:
        if names := re.findall(pattern, excerpt.text_before) or re.findall(pattern, excerpt.text):
            return str(names[-1])
    return None


def _parameters_by_name(name: str) -> int | None:
    if match := _BILLIONS.search(name):
        return int(int(match[1] or 1) * float(match[2]) * 1e9)
    known_sizes = tomllib.loads(Path(__file__).with_name("known_sizes.toml").read_text())
    for known_name, billions in known_sizes.items():
        if name.lower().replace("-", "").startswith(known_name.replace("-", "")):
            return int(billions * 1e9)
    return None
