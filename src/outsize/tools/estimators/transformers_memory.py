"""Works out what plain transformers holds on one device at its peak, in `generate` and `Trainer`.

Each result is a breakdown: a dictionary of bytes by the name of what they hold.
"""

from dataclasses import dataclass, replace

from outsize.planner.catalog.dimensions import Dimensions

_FLOAT32_BYTES = 4

# What the loss adds for each logit: a float32 copy, its log-softmax, and their gradient.
_LOSS_BYTES_PER_LOGIT = 3 * _FLOAT32_BYTES


@dataclass(frozen=True)
class TrainerStep:
    """What one device does in a forward and backward pass of `Trainer`."""

    rows: int
    seq_len: int
    value_bytes: int
    lora: int | None = None
    """The rank of the LoRA adapter, or None to train the whole model."""
    checkpoints: bool = False
    """Whether gradient checkpointing is on."""
    accumulates: bool = False
    """Whether gradients are kept from earlier passes."""
    shards: int = 1
    """How many devices FSDP shards the state over."""


def generation_parts(
    model: Dimensions, *, rows: int, prompt_tokens: int, new_tokens: int, value_bytes: int
) -> dict[str, int]:
    """Return the peak of `generate`, which comes either in the prefill or at the last token."""
    in_prefill = _prefill_parts(model, rows, prompt_tokens, value_bytes)

    kv_bytes = rows * model.kv_bytes(prompt_tokens + new_tokens, value_bytes)
    growing_layer_bytes = kv_bytes // model.layers  # Appending to a layer copies it.
    at_last_token = {
        "KV cache": kv_bytes + growing_layer_bytes,
        "logits": rows * model.vocabulary * (value_bytes + 2 * _FLOAT32_BYTES),
    }
    return {"weights": model.weights_bytes(value_bytes)} | _larger(in_prefill, at_last_token)


def _prefill_parts(
    model: Dimensions, rows: int, prompt_tokens: int, value_bytes: int
) -> dict[str, int]:
    """Return the peak of the prefill, in which the prompts go through in one piece."""
    num_tokens = rows * prompt_tokens
    # A sliding layer keeps a view of all the prompt's keys until the next step.
    kv_bytes = rows * replace(model, window=prompt_tokens).kv_bytes(prompt_tokens, value_bytes)
    num_mlp_tensors = 3 if model.is_gated else 2
    mlp_bytes = num_tokens * value_bytes * (num_mlp_tensors * model.ffn + 4 * model.hidden)

    if not model.has_sdpa:
        # The last block's scores are still held beside this one's. The softmax is in float32, so
        # it first makes a copy of scores that are not.
        bytes_per_score = 2 * value_bytes + _FLOAT32_BYTES
        if value_bytes != _FLOAT32_BYTES:
            bytes_per_score += _FLOAT32_BYTES
        scores_bytes = num_tokens * model.heads * prompt_tokens * bytes_per_score
        if scores_bytes > mlp_bytes:
            return {"KV cache": kv_bytes, "attention scores": scores_bytes}
    return {"KV cache": kv_bytes, "activations": mlp_bytes}


def training_parts(model: Dimensions, step: TrainerStep) -> dict[str, int]:
    """Return the peak of a step with AdamW, whose moments have the dtype of the weights.

    Gradients appear as activations are freed, unless they accumulate. So the peak comes either at
    the loss, or at the end of the backward pass.
    """
    num_tokens = step.rows * step.seq_len
    weights_bytes = model.weights_bytes(step.value_bytes)
    trained_bytes = _trained_bytes(model, step)
    state = {"weights": weights_bytes // step.shards, "moments": 2 * trained_bytes}
    if step.shards > 1:
        embeddings_bytes = model.vocabulary * model.hidden * step.value_bytes
        state["gathered weights"] = 4 * weights_bytes // model.layers + 2 * embeddings_bytes

    block_bytes = num_tokens * _block_activation_bytes_per_token(model, step)
    block_input_bytes = num_tokens * model.hidden * step.value_bytes
    saved_bytes = block_input_bytes if step.checkpoints else block_bytes
    at_loss = {
        "gradients": trained_bytes if step.accumulates else 0,
        "activations": saved_bytes * model.layers,
        "logits": num_tokens * model.vocabulary * (_LOSS_BYTES_PER_LOGIT + step.value_bytes),
    }
    after_backward = {"gradients": trained_bytes, "activations": block_bytes}
    return state | _larger(at_loss, after_backward)


def _trained_bytes(model: Dimensions, step: TrainerStep) -> int:
    """Return the size of the trained weights on one device. A LoRA adapter is in float32."""
    if not step.lora:
        return model.parameters * step.value_bytes // step.shards
    num_values = 0
    for tensor in model.tensors:
        if tensor.is_block_matrix and len(tensor.shape) == 2:
            num_values += step.lora * sum(tensor.shape) * tensor.copies
    return _FLOAT32_BYTES * num_values


def _block_activation_bytes_per_token(model: Dimensions, step: TrainerStep) -> int:
    """Return what a block saves of one token for the backward pass."""
    attention_values = 2 * (model.heads + model.kv_heads) * model.head_dim
    mlp_values = (4 if model.is_gated else 2) * model.ffn
    num_bytes = step.value_bytes * (4 * model.hidden + attention_values + mlp_values)
    num_bytes += 2 * _FLOAT32_BYTES * model.hidden  # The two norms work in float32.
    if not model.has_sdpa:
        num_bytes += model.heads * step.seq_len * (step.value_bytes + _FLOAT32_BYTES)
    return num_bytes


def _larger(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    """Return the breakdown with the larger total."""
    return first if sum(first.values()) >= sum(second.values()) else second
