"""Translates between a GGUF's tensors and transformers' parameters, by a family's rules."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.family import GgufFamily, TensorTable
from outsize.checkpoint.gguf.tensor_rules import StoredInKey, TensorRule, as_rule
from outsize.checkpoint.gguf.tensor_scope import TensorScope, bias_name
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError

_LAYER_PARAMETER = re.compile(r"(model\.layers\.(?P<layer>\d+)\.)?(?P<name>.*)")
_TEXT_MODEL = re.compile(r"(model\.)?language_model\.(model\.)?(?P<name>.*)")
_OTHER_MODALITIES = ("v.", "a.", "mm.")
"""Ollama keeps the parts that take images or sound in the language model's file."""


def index_tensors(
    gguf: GgufDescription, family: GgufFamily, fields: Fields
) -> dict[str, StoredTensor]:
    """Return the model's tensors as transformers names and arranges them.

    `fields` must have been read from this `gguf`, since some tensors stand for fields.
    """
    index = _read_table(gguf, fields, family.outer_tensors(fields), gguf_prefix="")
    num_layers = fields["num_hidden_layers"]
    for layer in range(num_layers):
        layer_index = _read_table(gguf, fields, family.layer_tensors, f"blk.{layer}.")
        index |= {f"model.layers.{layer}.{name}": stored for name, stored in layer_index.items()}
    index |= index_mtp_tensors(gguf, family, fields)

    mtp_prefixes = [f"blk.{block}." for block in range(num_layers, gguf.get("block_count", int))]
    unneeded_prefixes = (*_OTHER_MODALITIES, *mtp_prefixes)
    for tensor in gguf.tensors.values():
        if tensor.name not in gguf.used and not tensor.name.startswith(unneeded_prefixes):
            raise InputError(
                f"{tensor.file} has a tensor {tensor.name}, "
                f"for which {gguf.architecture} has no place."
            )
    if family.wrapper_type:
        return {re.sub(r"^model\.", "model.language_model.", name): index[name] for name in index}
    return index


def index_mtp_tensors(
    gguf: GgufDescription, family: GgufFamily, fields: Fields
) -> dict[str, StoredTensor]:
    """Return the blocks for multi-token prediction, under the names of the original checkpoint."""
    if family.mtp is None:
        return {}
    layer_table = {
        family.mtp.layer_prefix + name: rule for name, rule in family.layer_tensors.items()
    }
    table = {**layer_table, **family.mtp.tensors}
    index = {}
    for number in range(fields[family.mtp.count_field]):
        layer = fields["num_hidden_layers"] + number
        for name, stored in _read_table(gguf, fields, table, f"blk.{layer}.").items():
            index[name.format(layer=layer, index=number)] = stored
    return index


def _read_table(
    gguf: GgufDescription, fields: Fields, table: TensorTable, gguf_prefix: str
) -> dict[str, StoredTensor]:
    """Return those of a table's parameters, and of their biases, that the file has."""
    claimed = [rule for rule in table.values() if isinstance(rule, str)]
    index = {}
    for name, rule in table.items():
        scopes = {name: TensorScope(gguf, fields, gguf_prefix, claimed=claimed)}
        if name.endswith(".weight"):
            scopes[bias_name(name)] = TensorScope(gguf, fields, gguf_prefix, is_bias=True)
        for parameter_name, scope in scopes.items():
            try:
                stored = as_rule(rule).read(scope)
            except ValueError:
                raise scope.taken[-1].misshapen() from None
            if stored:
                index[parameter_name] = stored
    return index


def text_model_names(names: Collection[str]) -> dict[str, str]:
    """Return the names that belong to a model's text part, each with its name in a text model."""
    matches = {name: _TEXT_MODEL.fullmatch(name) for name in names}
    if not any(matches.values()):
        return {name: name for name in names}
    text_names = {}
    for name, match in matches.items():
        short_name = match["name"] if match else name
        if short_name.startswith("lm_head."):
            text_names[name] = short_name
        elif match:
            text_names[name] = f"model.{short_name}"
    return text_names


@dataclass(frozen=True)
class ParameterWriter:
    """Turns the values of one parameter into those of a GGUF's tensors."""

    rule: TensorRule
    fields: Fields
    prefix: str
    is_bias: bool

    @classmethod
    def find(cls, name: str, family: GgufFamily, fields: Fields) -> "ParameterWriter | None":
        """Return the writer of the parameter `name`, or None if the family has no rule for it."""
        match = _LAYER_PARAMETER.fullmatch(name)
        assert match
        table = family.outer_tensors(fields)
        prefix = ""
        if match["layer"] and name not in table:
            table, prefix, name = family.layer_tensors, f"blk.{match['layer']}.", match["name"]
        is_bias = name.endswith(".bias") and name not in table
        key = name.removesuffix(".bias") + ".weight" if is_bias else name
        return cls(as_rule(table[key]), fields, prefix, is_bias) if key in table else None

    @property
    def key(self) -> str | None:
        """The key that holds the parameter, if it becomes no tensor."""
        return self.rule.key if isinstance(self.rule, StoredInKey) else None

    def write(self, values: Tensor) -> dict[str, Tensor]:
        """Do as `TensorRule.write`, with the tensors' full names."""
        return {
            self.prefix + (bias_name(name) if self.is_bias else name): tensor
            for name, tensor in self.rule.write(values, self.fields).items()
        }
