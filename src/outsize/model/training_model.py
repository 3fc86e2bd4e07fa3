"""A model's own forward, set up for training."""

from collections.abc import Collection
from typing import Any

import torch

from outsize.model.lazy_logits import LazyLogits
from outsize.model.meta_model import MetaModel
from outsize.model.ops import UnsupportedModel


class TrainingModel:
    """Takes over a skeleton. The caller fills in every tensor that is used."""

    def __init__(self, meta_model: MetaModel) -> None:
        self.meta_model, self._model = meta_model, meta_model.model
        self._model.train()
        for module in self._model.modules():
            if getattr(module, "layerdrop", 0):
                raise UnsupportedModel(
                    "Its config sets layerdrop, which skips blocks at random. Set that to 0."
                )
            if getattr(config := module.__dict__.get("config"), "output_router_logits", False):
                config.output_router_logits = False  # type: ignore[union-attr]
        self.head: Any = self._model.get_output_embeddings()
        name = next(
            (name for name, module in self._model.named_modules() if module is self.head), None
        )
        if name is None or type(self.head).forward is not torch.nn.Linear.forward:
            raise UnsupportedModel("Its head is not a plain linear layer.")
        self.head.forward = LazyLogits
        self.reworks_logits = False
        """Whether a forward has scaled or capped them."""
        self.head_weight = f"{name}.weight"

    def forward(self, input_ids: torch.Tensor) -> LazyLogits:
        logits = self._model(input_ids=input_ids, use_cache=False, return_dict=True).logits
        if not isinstance(logits, LazyLogits) or logits.hidden.shape[:-1] != input_ids.shape:
            raise UnsupportedModel("Its logits do not come straight from its head.")
        self.reworks_logits = bool(logits.steps)
        return logits

    def block_of(self, names: Collection[str]) -> str | None:
        """The block that has all these tensors, if one does."""
        return next(
            (
                block
                for block in self.meta_model.blocks
                if all(n.startswith(f"{block}.") for n in names)
            ),
            None,
        )
