"""Well-known models, for planning without the hub.

models.json has their configs. `python -m tests.planner.catalog.write` makes dimensions.json from
it, so that their sizes can be looked up without importing transformers.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from outsize.planner.catalog.dimensions import Dimensions, TensorDimensions
from outsize.planner.catalog.quantization import Quantization

# The words in a name that do not change a model's dimensions.
_TUNING = re.compile(r"^meta-|[-_ ](instruct|chat|hf|it|pt|base|uncensored|bf16|fp16)(?![a-z0-9])")
_VERSION = re.compile(r"[-_ ]v\d[\d.]*")
_QUANTIZED = re.compile(r"[-_ ](awq|gptq|fp8|autoround|int[48]|[48]bit)(?![a-z0-9])")


@dataclass(frozen=True)
class KnownModel:
    """A model whose dimensions are those of an entry in the catalog."""

    name: str
    """Its hub id, which is the user's own if they gave one."""
    entry: str
    """The hub id of the catalog's entry."""
    quantization: dict[str, Any] | None
    """The `quantization_config` that its name suggests. Only unquantized configs are bundled."""

    def config_fields(self) -> dict[str, Any]:
        """Return the contents of the model's config.json."""
        fields = dict(_read_json("models.json")["configs"][self.entry])
        if self.quantization:
            fields["quantization_config"] = self.quantization
        return fields

    def dimensions(self) -> Dimensions:
        """Return the sizes of the model's parts."""
        fields = dict(_read_json("dimensions.json")[self.entry])
        fields["name"] = self.name
        fields["tensors"] = tuple(
            TensorDimensions(name, tuple(shape), copies)
            for name, shape, copies in fields["tensors"]
        )
        fields["quantization"] = Quantization.of(self.config_fields().get("quantization_config"))
        return Dimensions(**fields)


def known_names() -> list[str]:
    """Return the hub id of every entry in the catalog."""
    return list(_read_json("models.json")["configs"])


def find_model(name: str) -> KnownModel | None:
    """Look a model up by the last part of its hub id or path, whatever its case and tuning."""
    wanted = _short_name(name.strip().rstrip("/"))
    aliases = _read_json("models.json")["aliases"]
    entries = {_short_name(entry): entry for entry in known_names()} | aliases

    # An entry with the same version comes before one that differs in it.
    for ignored in ([_QUANTIZED, _TUNING], [_QUANTIZED, _TUNING, _VERSION]):
        wanted_key = _comparison_key(wanted, ignored)
        for short_name, entry in entries.items():
            if _comparison_key(short_name, ignored) == wanted_key:
                lacks_owner = "/" not in name and short_name not in aliases
                hub_id = _complete_hub_id(name.strip(), entry) if lacks_owner else name
                return KnownModel(hub_id, entry, _suggested_quantization(wanted))
    return None


@cache
def _read_json(file_name: str) -> dict[str, Any]:
    contents: dict[str, Any] = json.loads(Path(__file__).with_name(file_name).read_text())
    return contents


def _short_name(hub_id: str) -> str:
    """Return the part after the last slash, in lower case."""
    return hub_id.rpartition("/")[2].lower()


def _comparison_key(name: str, ignored: Sequence[re.Pattern[str]]) -> str:
    """Return a name without its separators and the words that `ignored` matches."""
    for pattern in ignored:
        name = pattern.sub("", name)
    return re.sub(r"[-_ ]", "", name)


def _complete_hub_id(name: str, entry: str) -> str:
    """Add the owner to a bare name. One longer than the entry's is another of its repositories."""
    owner, _, entry_name = entry.partition("/")
    return f"{owner}/{name}" if len(name) > len(entry_name) else entry


def _suggested_quantization(name: str) -> dict[str, Any] | None:
    """Return the usual `quantization_config` for a name such as `qwen2.5-7b-awq`."""
    words = set(_QUANTIZED.findall(name))
    if not words:
        return None
    if "fp8" in words:
        return {"quant_method": "fp8"}
    method = "awq" if "awq" in words else "gptq"
    bits = 8 if words & {"int8", "8bit"} else 4
    return {"quant_method": method, "bits": bits, "group_size": 128}
