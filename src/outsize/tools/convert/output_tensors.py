"""Decides which tensors the converted checkpoint has, and in which dtypes.

A tensor in a checkpoint has a key, and a parameter of the model has a name. The two often differ,
and one parameter may be made of several keys, as when each expert is stored apart.
"""

import re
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


class OutputTensors:
    """The tensors to write, before any quantization.

    They keep the source's keys and layout, so whatever reads that kind of model reads these.
    `merged_names` are the parameters that an adapter changes. With no `dtype`, each tensor keeps
    its own.
    """

    def __init__(
        self,
        meta_model: MetaModel,
        index: Mapping[str, StoredTensor],
        *,
        source_name: str,
        merged_names: list[str],
        dtype: torch.dtype | None,
    ) -> None:
        self._meta_model = meta_model
        self._source_name = source_name
        self._merged_names = merged_names
        self._base_names = [name for name in meta_model.places if not self._is_lora_factor(name)]
        self.parameters = self.locate_parameters(index)
        """Where the source has each parameter, by name."""
        self.sources = dict(index)
        """What each output tensor is copied from, by key."""
        ties = meta_model.ties()
        self.is_untied = any(len(ties[name]) > 1 for name in ties if name in merged_names)
        """Whether the adapter changes a tied weight, so that the result cannot keep its ties."""
        self._restore_conv1d_layout()
        self._settle_ties()
        self.tensors = as_stored(self.sources)
        """A meta tensor with the shape and dtype of each output tensor, by key."""
        self.parameter_keys = self.locate_parameters(labelled(self.tensors))
        """Each parameter by name, with the keys that it is made of as the `file` of its extents."""
        if dtype:
            self._cast(dtype)

    def _is_lora_factor(self, name: str) -> bool:
        changed_name, num_replaced = re.subn(r"\.lora_[AB]\.", ".", name)
        return num_replaced > 0 and changed_name in self._merged_names

    def locate_parameters(self, index: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Return where a checkpoint with this index has each of the model's parameters."""
        return match_tensors(self._meta_model, index, self._base_names, self._source_name)

    def _restore_conv1d_layout(self) -> None:
        """Transpose back any Conv1D weight that a quantizer stored as that of a Linear."""
        restored = {}
        for name, parameter in self.parameters.items():
            if not isinstance(self._meta_model.places[name].module, Conv1D):
                continue
            if isinstance(parameter.extents[0], PackedExtent) and len(parameter.shape) == 2:
                restored[parameter.transpose(0, 1)] = parameter
        self.sources = {key: restored.get(stored, stored) for key, stored in self.sources.items()}

    def _settle_ties(self) -> None:
        """Store tied weights once, or each apart if an adapter on the head unties them.

        Such an adapter must not change the embedding.
        """
        keys = self.locate_parameters(labelled(as_stored(self.sources)))
        for name, tied_names in self._meta_model.ties().items():
            first_name = tied_names[0]
            if name == first_name or name not in keys or first_name not in keys:
                continue
            key = keys[name].extents[0].file
            is_stored_once = key == keys[first_name].extents[0].file
            if self.is_untied:
                if is_stored_once:
                    self.sources.pop(key, None)
                    self.sources |= dict.fromkeys(tied_names, self.parameters[name])
            elif not is_stored_once and self.parameters[name] == self.parameters[first_name]:
                self.sources.pop(key, None)  # It is a second key for the same bytes.

    def _cast(self, dtype: torch.dtype) -> None:
        """Give floating-point tensors `dtype`, except where the model keeps one in float32."""
        model_dtypes = {}
        for name, stored in self.parameter_keys.items():
            for extent in stored.extents:
                model_dtypes[extent.file] = self._meta_model.dtype_of(name)
        for key, tensor in self.tensors.items():
            # Old checkpoints keep a mask's -1e9, which float16 cannot hold.
            is_constant = key not in model_dtypes and tensor.ndim == 0
            if tensor.is_floating_point() and not is_constant:
                self.tensors[key] = tensor.to(model_dtypes.get(key, dtype))

    def copied_keys(self) -> list[str]:
        """Return the keys to copy from the source: all but those that merging writes in full."""
        merged_values = Counter[str]()
        for name in self._merged_names:
            for extent in self.parameter_keys[name].extents:
                merged_values[extent.file] += prod(extent.shape)
        return [key for key, tensor in self.tensors.items() if merged_values[key] < tensor.numel()]
