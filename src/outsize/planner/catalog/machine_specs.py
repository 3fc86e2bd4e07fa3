"""Looks up GPUs and cloud instances in machines.json, by names as people write them."""

import difflib
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from outsize.errors import InputError

# An entry of machines.json, whose "note" says what the figures mean.
Spec = dict[str, Any]

# The disk of a machine whose entry or report does not state one.
DEFAULT_DISK_BYTES = 2000 * 10**9

_NUM_SUGGESTIONS = 4
_MAX_MEMORY_GB = 100_000
_TYPICAL_MACS = ["m4", "m4-pro", "m4-max", "m3-ultra"]

# The words in a name that do not tell one machine from another.
_IGNORED_WORDS = re.compile(
    r"^(aws|ml)\b|nvidia|geforce|tesla|sxm\d?|hbm\de?|gpus?\b|\((r|tm)\)|\boam\b"
    r"|blackwell|(workstation|server|founders) edition|(with )?max-q( design)?|generation"
    r"|\b(amd|radeon|instinct|intel|graphics|apple|unified|v?ram|with|chip)\b"
    r"|macbook( pro| air)?|\bi?mac\b( mini| studio| pro)?"
)
_LAPTOP_WORDS = re.compile(r"mobile|notebook")

# A size of memory such as "80 GiB" or "40g".
_MEMORY_SIZE = re.compile(r"(?<![\w.])(\d{1,6}(?:\.\d+)?) ?(gib|gb|g)\b")


def gpu_specs() -> list[Spec]:
    """Return every GPU's entry. The caller must not change them."""
    return _read_catalog()["gpus"]


def find_gpu_spec(name: str) -> Spec | None:
    """Return the entry of the GPU that `name` means, with any size of memory that it states."""
    size = _MEMORY_SIZE.search(name.lower())
    key = _comparison_key(name)
    bare_key = _comparison_key(_MEMORY_SIZE.sub("", name.lower()))
    # A PCIe card without an entry of its own takes that of its model.
    for wanted in (key, key.replace("pcie", ""), bare_key, bare_key.replace("pcie", "")):
        spec = _specs_by_key().get(wanted)
        if spec and size and not wanted.endswith("gb"):
            return with_memory(spec, float(size[1]))
        if spec:
            return spec
    return None


def with_memory(spec: Spec, nominal_gb: float) -> Spec:
    """Return the entry of the same GPU or chip with another size of memory."""
    if not 0 < nominal_gb <= _MAX_MEMORY_GB:
        raise InputError(f"--hardware must have more than 0 and at most {_MAX_MEMORY_GB:,} GB.")
    if nominal_gb == spec["nominal_gb"] and not spec.get("unified"):
        return spec
    return spec | {
        "name": f"{_MEMORY_SIZE.sub('', spec['name']).rstrip('-')}-{nominal_gb:g}gb",
        "usable_gib": spec["usable_gib"] * nominal_gb / spec["nominal_gb"],
        "nominal_gb": nominal_gb,
        "size_is_stated": True,
    }


def find_instance_spec(name: str) -> Spec | None:
    """Return the entry of the cloud instance that `name` means, or None."""
    key = _comparison_key(name)
    for spec in _read_catalog()["instances"]:
        if _comparison_key(spec["name"]) == key:
            return spec
    return None


def similar_names(name: str) -> list[str]:
    """Return the few names of GPUs and instances that are most like `name`."""
    if re.search("mac|apple", name.lower()):
        return _TYPICAL_MACS
    specs = [*gpu_specs(), *_read_catalog()["instances"]]
    names = {_comparison_key(spec["name"]): spec["name"] for spec in specs}
    keys = difflib.get_close_matches(_comparison_key(name), names, _NUM_SUGGESTIONS, cutoff=0)
    return [names[key] for key in keys]


@cache
def _specs_by_key() -> dict[str, Spec]:
    return {
        _comparison_key(name): spec
        for spec in gpu_specs()
        for name in (spec["name"], *spec["aliases"])
    }


@cache
def _read_catalog() -> dict[str, list[Spec]]:
    path = Path(__file__).with_name("machines.json")
    catalog: dict[str, list[Spec]] = json.loads(path.read_text())
    return catalog


def _comparison_key(name: str) -> str:
    """Reduce a name to what identifies it: "NVIDIA A100-SXM4-40G" becomes "a10040gb"."""
    name = _IGNORED_WORDS.sub("", name.lower().strip())
    name = _MEMORY_SIZE.sub(r"\1gb", _LAPTOP_WORDS.sub("laptop", name))
    return re.sub(r"[^a-z0-9]", "", name)
