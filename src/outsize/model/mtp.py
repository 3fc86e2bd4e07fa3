"""A model's own head for multi-token prediction (arXiv 2412.19437), which proposes draft tokens.

The head is one more block. It takes a token's embedding and the model's last hidden state for the
token before, and predicts the token after. transformers leaves it out when it builds a model.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

_Tensor = TypeVar("_Tensor")

PREFIX = "mtp."
"""What the names of the head's tensors start with. They are Qwen's names."""

_QWEN_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_DEEPSEEK_TYPES = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
SUPPORTED_TYPES = (*_QWEN_TYPES, *_DEEPSEEK_TYPES)

# DeepSeek stores the head as the block after the last. These of its parts lie outside our block.
_DEEPSEEK_NAMES = {
    "enorm.": "pre_fc_norm_embedding.",
    "hnorm.": "pre_fc_norm_hidden.",
    "eh_proj.": "fc.",
    "shared_head.norm.": "norm.",
}
_DEEPSEEK_COPIES = ("embed_tokens.", "shared_head.head.")  # They are the model's own.


def is_supported(config: PreTrainedConfig) -> bool:
    """Return whether we know how this type's head is built."""
    return config.get_text_config(decoder=True).model_type in SUPPORTED_TYPES


def head_tensors(config: PreTrainedConfig, index: Mapping[str, _Tensor]) -> dict[str, _Tensor]:
    """Return a checkpoint's tensors of the head under our names. There are none if it has none."""
    if not is_supported(config):
        return {}
    num_layers = config.get_text_config(decoder=True).num_hidden_layers
    extra_block = f"model.layers.{num_layers}."
    tensors = {}
    for name, tensor in index.items():
        if name.startswith((PREFIX, f"model.{PREFIX}")):
            tensors[name.removeprefix("model.")] = tensor
        elif name.startswith(extra_block):
            inner_name = name.removeprefix(extra_block)
            if not inner_name.startswith(_DEEPSEEK_COPIES):
                tensors[PREFIX + _from_deepseek(inner_name)] = tensor
    return tensors if f"{PREFIX}fc.weight" in tensors else {}


def _from_deepseek(name: str) -> str:
    for theirs, ours in _DEEPSEEK_NAMES.items():
        if name.startswith(theirs):
            return ours + name.removeprefix(theirs)
    return f"layers.0.{name}"


class MtpHead(nn.Module):
    """The head's own weights. It shares the model's embedding and its output matrix."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        decoder: Any = model.get_decoder()
        config = _with_one_more_layer(decoder.config)
        hidden_size = config.hidden_size
        norm_class: Any = type(decoder.norm)
        make_norm = partial(norm_class, hidden_size, eps=config.rms_norm_eps)
        self.layer_idx: int = decoder.config.num_hidden_layers
        self.pre_fc_norm_embedding = make_norm()
        self.pre_fc_norm_hidden = make_norm()
        self.fc = nn.Linear(2 * hidden_size, hidden_size, bias=False)
        self.layers = nn.ModuleList([type(decoder.layers[-1])(config, self.layer_idx)])
        self.norm = make_norm()

    def forward(
        self, embeddings: torch.Tensor, previous_hidden: torch.Tensor, **block_arguments: Any
    ) -> torch.Tensor:
        """Return [1, tokens, hidden] states, from which the model's output matrix gives logits."""
        parts = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(previous_hidden)]
        output = self.layers[0](self.fc(torch.cat(parts, dim=-1)), **block_arguments)
        hidden: torch.Tensor = self.norm(output[0] if isinstance(output, tuple) else output)
        return hidden


def _with_one_more_layer(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a config with another layer like the last, but with attention and an indexer."""
    longer = copy.deepcopy(config)
    for name, value in vars(config).items():
        if isinstance(value, list) and len(value) == config.num_hidden_layers:
            own_kinds = {"linear_attention": "full_attention", "shared": "full"}
            setattr(longer, name, [*value, own_kinds.get(value[-1], value[-1])])
    longer.num_hidden_layers += 1
    return longer
