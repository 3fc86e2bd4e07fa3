"""Writes a transformers OPT as metaseq would have, sharing no code with outsize's reader."""

import argparse
import collections
import json
import sys
import types
import typing
from pathlib import Path
from unittest import mock

import numpy as np
import tokenizers
import torch

from tests.support import tiny

KINDS = {
    # From reshard_fsdp: fused attention, and all tensors are views of one storage.
    "resharded": "reshard-model_part-{}.pt",
    # BlenderBot 3's download: fused attention.
    "consolidated": "consolidated.pt",
    # From reshard_model_parallel: fused attention, and a stale count of parts.
    "model_parallel": "reshard-model_part-{}.pt",
    # From convert_to_singleton: separate attention, and an OmegaConf config.
    "restored": "restored.pt",
}
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the")]


def tiny_opt(**changes):
    """Return an OPT that splits into up to 8 parts, with a row for each of the tokenizer's ids."""
    usual = {
        "vocab_size": 272,
        "hidden_size": 64,
        "word_embed_proj_dim": 64,
        "num_attention_heads": 8,
        "num_hidden_layers": 2,
        "tie_word_embeddings": True,
        "pad_token_id": 1,
        "bos_token_id": 2,
        "eos_token_id": 2,
    }
    return tiny.tiny_model("opt", **usual | changes)


def write(model, folder, kind="model_parallel", parts=1, *, legacy=False, edit=None):
    """Write a checkpoint, and return its folder. `edit` may change each part's dictionary first."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    name = KINDS[kind]
    if parts > 1 and "{}" not in name:
        name = name.replace(".pt", "-model_part-{}.pt")
    modules, classes = _absent_packages()
    for part in range(parts):
        tensors = _tensors(model, part, parts, fused=kind != "restored")
        state = {
            "model": _in_one_storage(tensors) if kind == "resharded" else tensors,
            "cfg": {"model": _settings(model.config), "common": {"model_parallel_size": 2}},
            "extra_state": {
                "train_iterator": classes.Iterator(),
                "order": np.arange(3),
                "seen": {1, 2},
            },
            "optimizer_history": [
                {"optimizer_name": "MemoryEfficientFP16Optimizer", "num_updates": 4800}
            ],
            "args": None,
        }
        if kind == "resharded":
            state["shard_metadata"] = {
                "param_metadata": [{"fsdp_path": "", "params": {"flat_param_0": {}}}]
            }
        if edit:
            edit(state)
        if kind == "restored":
            state["cfg"] = _as_omegaconf(state["cfg"], None, classes)
        with mock.patch.dict(sys.modules, modules):
            torch.save(state, folder / name.format(part), _use_new_zipfile_serialization=not legacy)
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    tokens = [
        "<s>",
        "<pad>",
        "</s>",
        "<unk>",
        *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
    ]
    tokens += [left + right for left, right in MERGES]
    (folder / "gpt2-vocab.json").write_text(
        json.dumps({token: number for number, token in enumerate(tokens)})
    )
    lines = ["#version: 0.2", *(" ".join(pair) for pair in MERGES)]
    (folder / "gpt2-merges.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _settings(config):
    return argparse.Namespace(
        arch="transformer_lm_megatron",
        decoder_layers=config.num_hidden_layers,
        decoder_embed_dim=config.hidden_size,
        decoder_ffn_embed_dim=config.ffn_dim,
        decoder_attention_heads=config.num_attention_heads,
        decoder_input_dim=config.word_embed_proj_dim,
        decoder_normalize_before=config.do_layer_norm_before,
        max_target_positions=config.max_position_embeddings,
        activation_fn=config.activation_function,
        share_decoder_input_output_embed=config.tie_word_embeddings,
        decoder_learned_pos=True,
        no_scale_embedding=True,
        dropout=config.dropout,
        model_parallel_size=2,
    )


def _tensors(model, part, parts, fused):
    def share(tensor, dim=0):
        return tensor.chunk(parts, dim)[part]

    decoder = model.model.decoder
    tensors = {
        "version": torch.tensor([3.0]).to(model.dtype),
        "embed_tokens.weight": share(decoder.embed_tokens.weight),
    }
    tensors["embed_positions.weight"] = decoder.embed_positions.weight
    for number, layer in enumerate(decoder.layers):
        attention = layer.self_attn
        own = {}
        for kind in ("weight", "bias"):
            q = share(getattr(attention.q_proj, kind))
            k = share(getattr(attention.k_proj, kind))
            v = share(getattr(attention.v_proj, kind))
            projections = {"qkv": torch.cat([k, v, q])} if fused else {"q": q, "k": k, "v": v}
            own |= {f"self_attn.{name}_proj.{kind}": tensor for name, tensor in projections.items()}
            own[f"fc1.{kind}"] = share(getattr(layer.fc1, kind))
            own[f"self_attn_layer_norm.{kind}"] = getattr(layer.self_attn_layer_norm, kind)
            own[f"final_layer_norm.{kind}"] = getattr(layer.final_layer_norm, kind)
        for name, linear in {"self_attn.out_proj": attention.out_proj, "fc2": layer.fc2}.items():
            own |= {f"{name}.weight": share(linear.weight, 1), f"{name}.bias": linear.bias}
        tensors |= {f"layers.{number}.{name}": tensor for name, tensor in own.items()}
    if norm := decoder.final_layer_norm:
        tensors |= {"layer_norm.weight": norm.weight, "layer_norm.bias": norm.bias}
    if decoder.project_in:
        tensors["project_in_dim.weight"] = decoder.project_in.weight
        tensors["project_out_dim.weight"] = decoder.project_out.weight
    if fused or not model.config.tie_word_embeddings:
        tensors["output_projection.weight"] = share(model.lm_head.weight)
    return collections.OrderedDict(
        (f"decoder.{name}", tensor.detach().clone(memory_format=torch.contiguous_format))
        for name, tensor in tensors.items()
    )


def _in_one_storage(tensors):
    storage = torch.cat([tensor.flatten() for tensor in tensors.values()])
    runs = storage.split([tensor.numel() for tensor in tensors.values()])
    return {
        name: run.view(tensor.shape)
        for (name, tensor), run in zip(tensors.items(), runs, strict=True)
    }


def _absent_packages():
    """Return modules and classes with the names that real files have, to import while saving."""
    module_names = {
        "Iterator": "metaseq.data.iterators",
        "DictConfig": "omegaconf.dictconfig",
        "AnyNode": "omegaconf.nodes",
        "Metadata": "omegaconf.base",
    }
    classes = {
        name: type(name, (), {"__module__": module_name})
        for name, module_name in module_names.items()
    }
    modules = {
        name: types.ModuleType(name)
        for name in ("metaseq", "metaseq.data", "omegaconf", *module_names.values())
    }
    for name, module_name in module_names.items():
        setattr(modules[module_name], name, classes[name])
    return modules, types.SimpleNamespace(**classes)


def _as_omegaconf(value, parent, classes):
    node = classes.DictConfig() if isinstance(value, dict) else classes.AnyNode()
    node._metadata = classes.Metadata()
    node._parent = parent
    vars(node._metadata).update(
        ref_type=typing.Any, object_type=dict, resolver_cache=collections.defaultdict(dict)
    )
    if isinstance(value, dict):
        node._content = {key: _as_omegaconf(each, node, classes) for key, each in value.items()}
    else:
        node._val = value
    return node
