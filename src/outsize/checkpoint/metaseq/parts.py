"""Reads one file of a metaseq checkpoint, and checks that several belong together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Self

import torch

from outsize.checkpoint.pickle_stub import fields_of
from outsize.checkpoint.pickles import index_training_state
from outsize.checkpoint.source import FORMATS, open_weight_file, refuse_truncated
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError

SIZE_SETTINGS = {
    "decoder_layers": "num_hidden_layers",
    "decoder_embed_dim": "hidden_size",
    "decoder_ffn_embed_dim": "ffn_dim",
    "decoder_attention_heads": "num_attention_heads",
}
"""The settings that give a model's size, as metaseq and transformers name them."""

_FSDP_WRAPPERS = re.compile(r"_fsdp_wrapped_module\.|_fpw_module\.")
_SAMPLE_VALUES = 256
_MAX_REPLICA_DIFFERENCE = 0.5
"""As a share of a replica's norm. One model's differ by rounding, and unrelated ones by 1.4."""


@dataclass(frozen=True)
class MetaseqPart:
    """One rank's file: the model's settings, and that rank's share of each tensor."""

    path: Path
    settings: dict[str, Any]
    tensors: dict[str, StoredTensor]
    training_step: int | None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Index a .pt file, and raise `InputError` unless it is a consolidated one of metaseq's."""
        with open_weight_file(str(path), lambda: path.open("rb")) as (file, file_bytes):
            state, extents = index_training_state(str(path), file, file_bytes)
        refuse_truncated(str(path), extents, file_bytes)
        if any("flat_param" in key for key in extents):
            raise _flat_shards_error(path, has_metadata=bool(state.get("shard_metadata")))
        tensors = {
            _FSDP_WRAPPERS.sub("", key): StoredTensor.of(extent) for key, extent in extents.items()
        }
        if not any(key.startswith("decoder.") for key in tensors):
            raise InputError(
                f"{path} is in raw PyTorch format, and not from metaseq. outsize reads {FORMATS}."
            )
        return cls(path, _model_settings(state), tensors, _training_step(state))

    def shared_facts(self) -> dict[str, str]:
        """Return what every part of one checkpoint has in common, in words for a message."""
        facts = {name: str(self.settings.get(name)) for name in SIZE_SETTINGS}
        for key, stored in self.tensors.items():
            facts[key] = f"{list(stored.shape)} ({stored.extents[0].dtype})"
        facts["the training step"] = str(self.training_step)
        return facts

    def read_sample(self, key: str) -> torch.Tensor:
        """Read a few values from the middle of a tensor."""
        stored = self.tensors[key]
        middle = prod(stored.shape) // 2
        values = torch.empty(min(_SAMPLE_VALUES, middle))
        with WeightFiles([str(self.path)]) as files:
            files.load_run(stored, middle, values)
        return values


def _model_settings(state: dict[str, Any]) -> dict[str, Any]:
    """Return the settings under `cfg.model` or, in an older file, under `args`."""
    config = fields_of(state.get("cfg"))
    return fields_of(config.get("model")) or fields_of(state.get("args"))


def _training_step(state: dict[str, Any]) -> int | None:
    history = state.get("optimizer_history")
    if not isinstance(history, list) or not history:
        return None
    step = fields_of(history[-1]).get("num_updates")
    return step if isinstance(step, int) else None


def _flat_shards_error(path: Path, has_metadata: bool) -> InputError:
    """Return the error for a file of flat FSDP shards, with the command that consolidates it."""
    if has_metadata:
        shards = re.sub(r"-shard\d+\.pt$", "-shard*.pt", str(path))
        part_match = re.search(r"-model_part-\d+", path.stem)
        part_suffix = part_match[0] if part_match else ""
        advice = (
            "For each part, run metaseq's `python -m metaseq.scripts.reshard_fsdp "
            f"--input '{shards}' --output consolidated/reshard{part_suffix}.pt "
            "--num-output-shards 1 --unflatten-weights True --skip-optimizer-state True`, "
            "and open that folder."
        )
    else:
        advice = (
            f"Run metaseq's `python -m metaseq.scripts.convert_to_singleton {path.parent}`, "
            "and open restored.pt."
        )
    return InputError(
        f"{path} holds flat FSDP shards, which have to be consolidated first. {advice}"
    )


def check_headers_match(first: MetaseqPart, other: MetaseqPart) -> None:
    """Raise `InputError` if two parts differ in their settings, shapes or training step."""
    first_facts = first.shared_facts()
    other_facts = other.shared_facts()
    for name in first_facts | other_facts:
        in_first = first_facts.get(name, "absent")
        in_other = other_facts.get(name, "absent")
        if in_first != in_other:
            evidence = f"{name} is {in_first} in one and {in_other} in the other"
            raise _mismatch_error(first, other, evidence)


def check_values_match(
    parts: Sequence[MetaseqPart], replicated_key: str, split_keys: Sequence[str]
) -> None:
    """Raise `InputError` if a part is a copy of another, or is from another model of its shape.

    Neither shows in the headers, so this reads a little of each part. All must agree on the tensor
    that is replicated, and no two on those that are split.
    """
    if len(parts) == 1:
        return
    replica = parts[0].read_sample(replicated_key)
    parts_by_sample: dict[bytes, MetaseqPart] = {}
    for part in parts:
        difference = (part.read_sample(replicated_key) - replica).norm()
        if difference > _MAX_REPLICA_DIFFERENCE * replica.norm():
            raise _mismatch_error(parts[0], part, f"their copies of {replicated_key} differ")
        sample = torch.cat([part.read_sample(key) for key in split_keys])
        original = parts_by_sample.setdefault(sample.numpy().tobytes(), part)
        if original is not part and sample.any():  # Zeros prove nothing.
            raise InputError(
                f"{part.path} is a copy of {original.path.name}. "
                "Replace the wrong one with the real part."
            )


def _mismatch_error(first: MetaseqPart, other: MetaseqPart, evidence: str) -> InputError:
    return InputError(
        f"{first.path.name} and {other.path.name} in {first.path.parent} are not parts of the "
        f"same checkpoint: {evidence}. Keep each checkpoint in a folder of its own."
    )
