"""Runs a model's head for multi-token prediction in packed mode.

Every forward step ends with the head, so that its layer of the KV cache keeps up. The last hidden
state is kept as a recurrent state, so snapshots and rollbacks cover it like any other.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.masking_utils import causal_mask_function

from outsize.memory.kv_cache.slot_cache import SlotArrayId, SlotShape
from outsize.model.attention.interface import MaskRule
from outsize.model.attention.paged_cache import PagedCache
from outsize.model.chunk import Chunk
from outsize.model.mtp import MtpHead
from outsize.model.ops import ModelOps


class MtpRunner:
    """Hooks the head onto the end of a model's decoder, and runs it alone to draft."""

    def __init__(
        self, model: PreTrainedModel, head: MtpHead, ops: ModelOps, latent_layers: Collection[int]
    ) -> None:
        self._head = head
        self._ops = ops
        self._latent_layers = latent_layers
        self._decoder: Any = model.get_decoder()
        self._output_matrix: Any = model.get_output_embeddings()
        self._last_hidden = SlotArrayId(head.layer_idx, "hidden")
        self._decoder.register_forward_hook(self._keep_up, with_kwargs=True)

    def _keep_up(self, decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Take the tokens that the decoder has just run through the head too."""
        hidden = output.last_hidden_state[0]
        # A convolution with these two taps gives each token the values of the one before.
        taps = F.pad(hidden.new_ones((hidden.shape[1], 1)), (0, 1))
        delay = partial(self._ops.kernels.recurrent.causal_conv, silu=False)
        shape = SlotShape((1, hidden.shape[1]), hidden.dtype)
        previous_hidden = self._ops.update_states(
            self._last_hidden, shape, delay, hidden, taps, None
        )
        self._run_head(
            kwargs["input_ids"], kwargs["position_ids"], previous_hidden[None], kwargs["cache"]
        )

    def draft(
        self, chunk: Chunk, previous_hidden: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run the head on a chunk of one token. Return the next token's logits, and its own state.

        With no `previous_hidden`, the token follows those that the model has computed.
        """
        ops = self._ops
        ops.chunk = chunk
        if previous_hidden is None:
            previous_hidden = ops.read_state(self._last_hidden, chunk.spans[0].state_source)
        token_ids = torch.tensor([chunk.token_ids()], device=previous_hidden.device)
        positions = torch.tensor([chunk.positions()], device=previous_hidden.device)
        cache = PagedCache(ops, self._latent_layers, positions)
        hidden = self._run_head(token_ids, positions, previous_hidden, cache)
        return self._output_matrix(hidden)[0], hidden

    def _run_head(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        previous_hidden: torch.Tensor,
        cache: PagedCache,
    ) -> torch.Tensor:
        embeddings = self._decoder.embed_tokens(token_ids)
        rotary = self._decoder.rotary_emb
        # Multimodal RoPE takes a position along each of three axes, which are the same for text.
        rope_positions = (
            positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions
        )
        hidden: torch.Tensor = self._head(
            embeddings,
            previous_hidden,
            position_embeddings=rotary(embeddings, rope_positions),
            attention_mask=MaskRule(causal_mask_function, 0, 0, window=None),
            position_ids=positions,
            cache=cache,
        )
        return hidden
