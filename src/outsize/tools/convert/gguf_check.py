"""Checks that a GGUF would stand for the same model as a config, by reading its header back.

llama.cpp has no key for many of a config's fields, and assumes the published models' values.
"""

import dataclasses
import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from outsize.checkpoint.gguf import config as gguf_config
from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.family import GgufFamily
from outsize.checkpoint.gguf.writing import TensorEntry, all_fields, setting_tensors, write_header
from outsize.errors import InputError

_INCIDENTAL_FIELDS = re.compile(
    # These matter to training or to loading alone.
    r".*(token_id|dropout|pdrop|loss_coef|jitter_noise|initializer_range|dtype)|output_.*s"
    r"|use_cache|pretraining_tp|rescale_prenorm_residual|time_step_(min|max|floor)"
    r"|architectures|transformers_version|return_dict|id2label|label2id|problem_type"
    # These choose between ways to compute the same thing.
    r"|(mamba_)?chunk_size.*|use_mamba_kernels|moe_shared_expert_overlap|num_logits_to_keep"
    # These concern images, or blocks for multi-token prediction.
    r"|use_bidirectional_attention|.*(mtp|nextn).*"
    # Other fields or the tensors' shapes follow from these, or the writer has checked them.
    r"|rope_parameters|tie_word_embeddings|max_window_layers|use_sliding_window|full_attn_idxs"
    r"|rotary_dim|seed|.*ngram_(vocab_size.*|parts)"
    r"|.*intermediate_size|block_.*|expand|no_rope_layer_interval|vocab_size_per_layer_input"
)
_OFF: tuple[Any, ...] = (None, False, "nope", [])


def check_same_model(
    model_name: str, config: Any, family: GgufFamily, entries: Mapping[str, TensorEntry]
) -> None:
    """Raise `InputError` if a GGUF of the text model `config` would lose one of its settings."""
    fields = all_fields(config)
    written = _read_back(fields, family, entries)
    for field in dataclasses.fields(config):
        value = fields.get(field.name)
        found = written.get(field.name)
        if not _is_incidental(field.name, fields, written) and not _is_same(value, found):
            raise InputError(
                f"{model_name} has {field.name} = {value!r:.60}, which a GGUF cannot state: "
                f"llama.cpp would run it with {found!r:.60}."
            )


def _read_back(fields: Fields, family: GgufFamily, entries: Mapping[str, TensorEntry]) -> Fields:
    keys = gguf_config.model_keys(fields, family)
    with tempfile.TemporaryDirectory() as folder:
        header = write_header(Path(folder) / "model.gguf", family.architecture, keys, entries)
    values = setting_tensors(fields, family)
    tensors = {tensor.name: tensor for tensor in header.tensors}
    gguf = GgufDescription(header.metadata, tensors, lambda tensor: values[tensor.name])
    stated = gguf_config.config_fields(gguf, gguf_config.find_family(gguf))
    return all_fields(CONFIG_MAPPING[stated["model_type"]].from_dict(stated))


def _is_incidental(name: str, fields: Fields, written: Fields) -> bool:
    """Return whether a field makes no difference to this model."""
    layer_types = fields.get("layer_types")
    if name == "sliding_window":
        if layer_types and "sliding_attention" not in layer_types:
            return True
        return bool((fields[name] or 0) >= fields["max_position_embeddings"])
    if name == "mlp_layer_types" and name not in written:
        dense_layers = [layer for layer, kind in enumerate(fields[name]) if kind == "dense"]
        return dense_layers == list(range(written["first_k_dense_replace"]))
    is_for_experts = re.search(r"expert|group$|routed|topk_prob|moe", name)
    if is_for_experts and "moe" not in fields.get("layers_block_type", ["moe"]):
        return True
    return bool(_INCIDENTAL_FIELDS.fullmatch(name))


def _is_same(value: Any, found: Any) -> bool:
    if isinstance(value, float) and isinstance(found, int | float):
        return math.isclose(value, found, rel_tol=1e-6)
    return bool(value == found or (value in _OFF and found in _OFF))
