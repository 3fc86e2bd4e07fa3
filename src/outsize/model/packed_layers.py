"""Adapts every kind of layer besides plain attention to packed mode.

A layer that is not known here meets a cache that it cannot use. Its trace then fails, and the model
runs in a slower execution mode, which the plan reports.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from outsize.model import by_sequence, patches, recurrent
from outsize.model.attention import compressed, latent
from outsize.model.attention.paged_cache import PagedCache
from outsize.model.attention.sparse import SelectedKeys

# Our function for each of those that transformers' models call by these names.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": recurrent.causal_conv,
    "torch_chunk_gated_delta_rule": recurrent.delta_rule,
    "torch_recurrent_gated_delta_rule": recurrent.delta_rule,
    "chunk_kimi_delta_attention": recurrent.delta_rule,
    "recurrent_kimi_delta_attention": recurrent.delta_rule,
    "mamba2_scan_forward": recurrent.mamba2_scan,
    "mamba_scan_forward": recurrent.mamba_scan,
    "build_attention_mask_from_topk": SelectedKeys.from_top_k,
}


def adapt_layers(module: Any) -> None:
    """Change a model in place, once its attention function is ours."""
    class_name = type(module).__name__
    if class_name == "DeepseekV4Attention":
        compressed.take_over(module)
        return
    if class_name.endswith("Indexer"):
        if hasattr(module, "config"):  # MiniMax's names single keys only for eager attention.
            module.config = patches.with_eager_attention(module.config)
        by_sequence.split_by_sequence(module)
        return
    if class_name.endswith("PLELayer"):
        functions = {"causal_conv1d_fn": recurrent.dilated_conv}
        patches.replace_functions(module, functions, method="_short_conv")
        by_sequence.split_by_sequence(module)
        return

    patches.replace_functions(module, _FUNCTIONS)
    if hasattr(module, "expand_kv"):
        module.expand_kv = partial(latent.skip_expansion, module)
    if class_name == "Llama4TextAttention" and not module.use_rope:
        module.forward = partial(_count_positions_by_row, module.forward)
    for child in module.children():
        adapt_layers(child)


def latent_layers(model: nn.Module) -> frozenset[int]:
    """Return the layers of the cache that hold latents."""
    modules: Any = model.modules()
    return frozenset(module.layer_idx for module in modules if hasattr(module, "expand_kv"))


def _count_positions_by_row(
    forward: Callable[..., Any], *args: Any, cache: PagedCache, **kwargs: Any
) -> Any:
    """Run a layer that takes a token's position to be its row plus the length of the cache."""
    view: Any = copy.copy(cache)
    view.get_seq_length = cache.row_offsets
    return forward(*args, cache=view, **kwargs)
