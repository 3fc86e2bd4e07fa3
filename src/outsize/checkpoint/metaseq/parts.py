"""One file of a metaseq checkpoint, and whether several belong together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Self

import torch

from outsize.checkpoint.pickle_stub import fields_of
from outsize.checkpoint.pickles import index_training_state
from outsize.checkpoint.source import FORMATS, reading, refuse_truncated
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError

_WRAPPERS = re.compile(r"_fsdp_wrapped_module\.|_fpw_module\.")
_SHARED_SETTINGS = (
    "decoder_layers",
    "decoder_embed_dim",
    "decoder_ffn_embed_dim",
    "decoder_attention_heads",
)
_SAMPLE_VALUES = 256
_MAX_DRIFT = (
    0.5  # of a replica's norm. Those of one model differ by rounding, and unrelated ones by 1.4
)


@dataclass(frozen=True)
class MetaseqPart:
    path: Path
    settings: dict[str, Any]
    tensors: dict[str, StoredTensor]
    step: int | None

    @classmethod
    def read(cls, path: Path) -> Self:
        with reading(str(path), lambda: path.open("rb")) as (file, file_bytes):
            state, extents = index_training_state(str(path), file, file_bytes)
        refuse_truncated(str(path), extents, file_bytes)
        if any("flat_param" in key for key in extents):
            raise _flat(path, has_metadata=bool(state.get("shard_metadata")))
        tensors = {
            _WRAPPERS.sub("", key): StoredTensor.of(extent) for key, extent in extents.items()
        }
        if not any(key.startswith("decoder.") for key in tensors):
            raise InputError(
                f"{path} is in raw PyTorch format, and not from metaseq. outsize reads {FORMATS}."
            )
        settings = fields_of(fields_of(state.get("cfg")).get("model")) or fields_of(
            state.get("args")
        )
        history = state.get("optimizer_history")
        step = (
            fields_of(history[-1]).get("num_updates")
            if isinstance(history, list) and history
            else None
        )
        return cls(path, settings, tensors, step if isinstance(step, int) else None)

    def facts(self) -> dict[str, str]:
        """What every part of a model has in common."""
        facts = {name: str(self.settings.get(name)) for name in _SHARED_SETTINGS}
        facts |= {
            key: f"{list(stored.shape)} ({stored.extents[0].dtype})"
            for key, stored in self.tensors.items()
        }
        return facts | {"the training step": str(self.step)}

    def sample(self, key: str) -> torch.Tensor:
        stored = self.tensors[key]
        values = torch.empty(min(_SAMPLE_VALUES, prod(stored.shape) // 2))
        with WeightFiles([str(self.path)]) as files:
            files.load_run(stored, prod(stored.shape) // 2, values)
        return values


def _flat(path: Path, has_metadata: bool) -> InputError:
    if has_metadata:
        shards = re.sub(r"-shard\d+\.pt$", "-shard*.pt", str(path))
        part = re.search(r"-model_part-\d+|$", path.stem)
        advice = (
            f"For each part, run metaseq's `python -m metaseq.scripts.reshard_fsdp --input '{shards}' "
            f"--output consolidated/reshard{part[0] if part else ''}.pt --num-output-shards 1 "
            "--unflatten-weights True --skip-optimizer-state True`, and open that folder."
        )
    else:
        advice = f"Run metaseq's `python -m metaseq.scripts.convert_to_singleton {path.parent}`, and open restored.pt."
    return InputError(
        f"{path} holds flat FSDP shards, which have to be consolidated first. {advice}"
    )


def _different(first: MetaseqPart, other: MetaseqPart, evidence: str) -> InputError:
    return InputError(
        f"{first.path.name} and {other.path.name} in {first.path.parent} are not parts of the same checkpoint: "
        f"{evidence}. Keep each checkpoint in a folder of its own."
    )


def check_alike(first: MetaseqPart, other: MetaseqPart) -> None:
    ours, theirs = first.facts(), other.facts()
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise _different(
                first,
                other,
                f"{name} is {ours.get(name, 'absent')} in one and {theirs.get(name, 'absent')} in the other",
            )


def check_values(parts: Sequence[MetaseqPart], replicated: str, split: Sequence[str]) -> None:
    """Neither a copied part nor a stranger of the same shape shows in the headers, so this reads a little of each."""
    if len(parts) == 1:
        return
    replica, seen = parts[0].sample(replicated), dict[bytes, MetaseqPart]()
    for part in parts:
        if (part.sample(replicated) - replica).norm() > _MAX_DRIFT * replica.norm():
            raise _different(parts[0], part, f"their copies of {replicated} differ")
        own = torch.cat([part.sample(key) for key in split])
        if (twin := seen.setdefault(own.numpy().tobytes(), part)) is not part and own.any():
            raise InputError(
                f"{part.path} is a copy of {twin.path.name}. Replace the wrong one with the real part."
            )
