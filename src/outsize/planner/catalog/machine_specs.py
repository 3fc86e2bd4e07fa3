"""Looks up GPUs and cloud instances in machines.json, by names as people write them."""

import difflib
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

# An entry of machines.json, whose "note" says what the figures mean.
Spec = dict[str, Any]

# The disk of a machine whose entry or report does not state one.
DEFAULT_DISK_BYTES = 2000 * 10**9

_NUM_SUGGESTIONS = 4

# The words in a name that do not tell one machine from another.
_IGNORED_WORDS = re.compile(r"^(aws|ml)\b|nvidia|geforce|tesla|sxm\d?|hbm\de?|gpus?\b")

# A size of memory such as "80 GiB" or "40g". The A10G's last letter is not a unit.
_MEMORY_SIZE = re.compile(r"(\d) ?(gib|gb|g)\b(?<!a10g)")


def gpu_specs() -> list[Spec]:
    """Return every GPU's entry. The caller must not change them."""
    return _read_catalog()["gpus"]


def find_gpu_spec(name: str) -> Spec | None:
    """Return the entry of the GPU that `name` means, or None."""
    exact_key = _comparison_key(name)
    # A PCIe card without an entry of its own takes that of its model.
    for key in (exact_key, exact_key.replace("pcie", "")):
        for spec in gpu_specs():
            known_keys = [_comparison_key(known) for known in (spec["name"], *spec["aliases"])]
            key_without_size = key.replace(f"{spec['nominal_gb']}gb", "")
            if key in known_keys or key_without_size in known_keys:
                return spec
    return None


def find_instance_spec(name: str) -> Spec | None:
    """Return the entry of the cloud instance that `name` means, or None."""
    key = _comparison_key(name)
    for spec in _read_catalog()["instances"]:
        if _comparison_key(spec["name"]) == key:
            return spec
    return None


def similar_names(name: str) -> list[str]:
    """Return the few names of GPUs and instances that are most like `name`."""
    specs = [*gpu_specs(), *_read_catalog()["instances"]]
    names = {_comparison_key(spec["name"]): spec["name"] for spec in specs}
    keys = difflib.get_close_matches(_comparison_key(name), names, _NUM_SUGGESTIONS, cutoff=0)
    return [names[key] for key in keys]


@cache
def _read_catalog() -> dict[str, list[Spec]]:
    path = Path(__file__).with_name("machines.json")
    catalog: dict[str, list[Spec]] = json.loads(path.read_text())
    return catalog


def _comparison_key(name: str) -> str:
    """Reduce a name to what identifies it: "NVIDIA A100-SXM4-40G" becomes "a10040gb"."""
    name = _IGNORED_WORDS.sub("", name.lower().strip())
    name = _MEMORY_SIZE.sub(r"\1gb", name)
    return re.sub(r"[^a-z0-9]", "", name)
