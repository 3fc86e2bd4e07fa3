"""A model's own forward, set up for training."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from outsize.model import patches
from outsize.model.lazy_logits import LazyLogits
from outsize.model.meta_model import MetaModel
from outsize.model.ops import UnsupportedModel


class TrainingModel:
    """Takes over a `MetaModel`, and makes its head describe its logits without computing them.

    The caller fills in every tensor that is used.
    """

    def __init__(self, meta_model: MetaModel) -> None:
        self.meta_model = meta_model
        self._model = meta_model.model
        self._model.train()
        if any(getattr(module, "layerdrop", 0) for module in self._model.modules()):
            raise UnsupportedModel(
                "Its config sets layerdrop, which skips blocks at random. Set that to 0."
            )
        for config in patches.module_configs(self._model):
            if getattr(config, "output_router_logits", False):
                config.output_router_logits = False

        self.head: Any = self._model.get_output_embeddings()
        head_name = _name_of(self.head, self._model)
        if head_name is None or type(self.head).forward is not nn.Linear.forward:
            raise UnsupportedModel("Its head is not a plain linear layer.")
        self.head.forward = LazyLogits
        self.head_weight = f"{head_name}.weight"
        """The name of the head's matrix."""
        self.reworks_logits = False
        """Whether the latest forward scaled or capped the logits."""

    def forward(self, input_ids: torch.Tensor) -> LazyLogits:
        """Run the model on [batch, tokens] ids, as far as the input of its head."""
        logits = self._model(input_ids=input_ids, use_cache=False, return_dict=True).logits
        if not isinstance(logits, LazyLogits) or logits.hidden.shape[:-1] != input_ids.shape:
            raise UnsupportedModel("Its logits do not come straight from its head.")
        self.reworks_logits = bool(logits.steps)
        return logits

    def block_of(self, names: Collection[str]) -> str | None:
        """Return the block that has all these tensors, if one does."""
        for block in self.meta_model.blocks:
            if all(name.startswith(f"{block}.") for name in names):
                return block
        return None


def _name_of(wanted: nn.Module | None, model: nn.Module) -> str | None:
    return next((name for name, module in model.named_modules() if module is wanted), None)
