"""Decides which tensors the new checkpoint has, and in which types."""

from collections import Counter
from collections.abc import Mapping
from math import prod

import torch
from transformers.pytorch_utils import Conv1D

from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.model.meta_model import MetaModel
from outsize.model.saving import as_stored, labelled
from outsize.model.weight_mapping import match_tensors


class Contents:
    """They keep the source's names and layout, so whatever reads that kind of model reads these.

    `merged` names the parameters that an adapter changes. With no `dtype`, each tensor keeps its own.
    """

    def __init__(
        self,
        model: str,
        meta_model: MetaModel,
        index: Mapping[str, StoredTensor],
        merged: list[str],
        dtype: torch.dtype | None,
    ) -> None:
        self._model, self._meta_model, self._merged = model, meta_model, merged
        self._names = [
            name
            for name in meta_model.places
            if name.rpartition(".lora_")[0] + ".weight" not in merged
        ]
        self.parameters = self.match(index)
        self.sources = dict(index)
        """What each key is copied from."""
        self.is_untied = any(
            len(ties) > 1 for name, ties in meta_model.ties().items() if name in merged
        )
        self._turn_back()
        self._settle_ties()
        self.tensors = as_stored(self.sources)
        self.keys = self.match(labelled(self.tensors))
        """Each parameter, with the keys that it is made of as its extents' files."""
        if dtype:
            self._retype(dtype)

    def match(self, index: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        return match_tensors(self._meta_model, index, self._names, self._model)

    def _turn_back(self) -> None:
        """A quantizer may have stored a Conv1D as a Linear."""
        convolutions = [
            own
            for name, own in self.parameters.items()
            if isinstance(self._meta_model.places[name].module, Conv1D)
        ]
        packed = {
            own.transpose(0, 1): own
            for own in convolutions
            if isinstance(own.extents[0], PackedExtent) and len(own.shape) == 2
        }
        self.sources = {key: packed.get(stored, stored) for key, stored in self.sources.items()}

    def _settle_ties(self) -> None:
        """A tie is stored once. But an adapter on the head must not change the embedding, so that parts them."""
        keys = self.match(labelled(as_stored(self.sources)))
        for name, (first, *others) in self._meta_model.ties().items():
            if name not in keys or name == first or first not in keys:
                continue
            ours, theirs = keys[name].extents[0].file, keys[first].extents[0].file
            if self.is_untied and ours == theirs:
                self.sources.pop(ours, None)
                self.sources |= dict.fromkeys((first, *others), self.parameters[name])
            elif (
                not self.is_untied
                and ours != theirs
                and self.parameters[name] == self.parameters[first]
            ):
                self.sources.pop(ours, None)

    def _retype(self, dtype: torch.dtype) -> None:
        own = {
            e.file: self._meta_model.dtype_of(name)
            for name, stored in self.keys.items()
            for e in stored.extents
        }
        for key, tensor in self.tensors.items():
            is_constant = key not in own and tensor.ndim == 0  # old checkpoints keep a mask's -1e9
            if tensor.is_floating_point() and not is_constant:
                self.tensors[key] = tensor.to(own.get(key, dtype))

    def copied_keys(self) -> list[str]:
        """All but those that merging writes in full."""
        written = Counter[str]()
        for extent in (extent for name in self._merged for extent in self.keys[name].extents):
            written[extent.file] += prod(extent.shape)
        return [key for key, tensor in self.tensors.items() if written[key] < tensor.numel()]
