"""Reads a machine that the catalog lacks from its figures, as in `vram=24GB,bandwidth=900GB/s`."""

import re

from outsize.errors import InputError
from outsize.planner.catalog.machine_specs import Spec

_FIGURE = re.compile(r"(?P<key>[a-z-]+) ?= ?(?P<number>\d{1,6}(?:\.\d+)?) ?(?P<unit>[gt](?:i?b)?)?")
_MEMORY_KEYS = ("vram", "unified", "ram")
_KEYS = (*_MEMORY_KEYS, "bandwidth", "ram-bandwidth", "tflops", "cores")

# What is assumed where the description does not say.
_TFLOPS_PER_GB_S = 0.1
_HOST_LINK_GB_S = 32
_USABLE_SHARE = 0.97


def is_description(text: str) -> bool:
    """Return whether a value of --hardware describes a machine, rather than names one."""
    text = text.strip().lower()
    return text == "cpu" or ("=" in text and not text.endswith(".json"))


def describe_spec(text: str) -> Spec:
    """Return an entry like the catalog's. A machine with no GPU has one with no memory."""
    figures = {} if text == "cpu" else _read_figures(text)
    memory_gb = figures.get("vram") or figures.get("unified") or 0
    if "unified" in figures and ("vram" in figures or "ram" in figures):
        raise InputError(f"--hardware {text!r} has unified memory, so it cannot have another.")
    if memory_gb and "bandwidth" not in figures:
        raise InputError(f"--hardware {text!r} needs its memory's speed, as in bandwidth=900GB/s.")

    bandwidth = figures.get("bandwidth", 1)
    spec: Spec = {
        "name": text,
        "nominal_gb": memory_gb,
        "usable_gib": memory_gb * _USABLE_SHARE,
        "memory_gb_s": bandwidth,
        "tflops": figures.get("tflops", bandwidth * _TFLOPS_PER_GB_S),
        "bfloat16": True,
        "host_link_gb_s": _HOST_LINK_GB_S,
        "peer_gb_s": 0,
        "unverified": "",
        "is_described": True,
    }
    if "unified" in figures:
        spec |= {"unified": True, "cuda": False, "size_is_stated": True}
    if "ram" in figures:
        spec["ram_gib"] = figures["ram"]
    if "cores" in figures:
        spec["cores"] = max(1, int(figures["cores"]))
    if ram_rate := figures.get("ram-bandwidth", None if memory_gb else figures.get("bandwidth")):
        spec["ram_gb_s"] = ram_rate
    return spec


def _read_figures(text: str) -> dict[str, float]:
    """Return the numbers by their keys, with sizes in GB and rates in GB/s."""
    figures = {}
    for item in re.split(r"\s*,\s*|\s+(?=[a-z-]+ ?=)", text):
        match = _FIGURE.fullmatch(item.removesuffix("/s"))
        if not match or match["key"] not in _KEYS or not float(match["number"]):
            raise InputError(
                f"--hardware cannot use {item!r}. Give a positive number for any of "
                f"{', '.join(_KEYS)}, as in vram=24GB,bandwidth=900GB/s,ram=64GB."
            )
        if match["key"] in figures:
            raise InputError(f"--hardware {text!r} gives {match['key']} twice.")
        scale = 1
        if (match["unit"] or "").startswith("t"):
            scale = 1024 if match["key"] in _MEMORY_KEYS else 1000
        figures[match["key"]] = float(match["number"]) * scale
    return figures
