"""Well-known models, for planning without the hub. `python -m tests.planner.catalog.write` makes dimensions.json."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from outsize.planner.catalog.dimensions import Dimensions, Quantization, TensorDimensions

# Words that tell tunings of one model apart.
_TUNING = re.compile(r"^meta-|[-_ ](instruct|chat|hf|it|pt|base|uncensored|bf16|fp16)(?![a-z0-9])")
_VERSION = re.compile(r"[-_ ]v\d[\d.]*")
_QUANTIZED = re.compile(r"[-_ ](awq|gptq|fp8|autoround|int[48]|[48]bit)(?![a-z0-9])")


@dataclass(frozen=True)
class KnownModel:
    name: str
    """A hub id: the user's, if they gave one."""
    entry: str
    quantization: dict[str, Any] | None
    """What the name suggests, since only unquantized configs are bundled."""

    def config_fields(self) -> dict[str, Any]:
        stated = {"quantization_config": self.quantization} if self.quantization else {}
        return dict(_read("models.json")["configs"][self.entry]) | stated

    def dimensions(self) -> Dimensions:
        fields = _read("dimensions.json")[self.entry]
        tensors = tuple(
            TensorDimensions(name, tuple(shape), copies)
            for name, shape, copies in fields["tensors"]
        )
        quantization = Quantization.of(self.config_fields().get("quantization_config"))
        return Dimensions(
            **fields | {"name": self.name, "tensors": tensors, "quantization": quantization}
        )


@cache
def _read(name: str) -> dict[str, Any]:
    contents: dict[str, Any] = json.loads(Path(__file__).with_name(name).read_text())
    return contents


def known_names() -> list[str]:
    return list(_read("models.json")["configs"])


def find_model(name: str) -> KnownModel | None:
    """By the last part of a hub id or path, whatever its case and tuning."""
    last = name.strip().rstrip("/").rpartition("/")[2].lower()
    entries = {entry.rpartition("/")[2].lower(): entry for entry in known_names()} | _read(
        "models.json"
    )["aliases"]
    for ignored in ([_QUANTIZED, _TUNING], [_QUANTIZED, _TUNING, _VERSION]):
        for short, entry in entries.items():
            if _key(short, ignored) == _key(last, ignored):
                is_bare = "/" not in name and short not in _read("models.json")["aliases"]
                return KnownModel(
                    _hub_id(entry, name.strip()) if is_bare else name, entry, _suggested(last)
                )
    return None


def _hub_id(entry: str, name: str) -> str:
    """A name that says more than the entry's is another repository of the same owner."""
    owner, _, short = entry.partition("/")
    return f"{owner}/{name}" if len(name) > len(short) else entry


def _key(name: str, ignored: list[re.Pattern[str]]) -> str:
    for pattern in ignored:
        name = pattern.sub("", name)
    return re.sub(r"[-_ ]", "", name)


def _suggested(name: str) -> dict[str, Any] | None:
    words = set(_QUANTIZED.findall(name))
    if not words or "fp8" in words:
        return {"quant_method": "fp8"} if words else None
    bits = 8 if words & {"int8", "8bit"} else 4
    return {"quant_method": "awq" if "awq" in words else "gptq", "bits": bits, "group_size": 128}
