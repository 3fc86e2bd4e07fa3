"""The description of a family of models, from which its GGUFs are both read and written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.merged_tensors import MERGED_QKV, MergedTensor
from outsize.checkpoint.gguf.settings import Setting
from outsize.checkpoint.gguf.tensor_rules import RuleOrName

TensorTable = Mapping[str, RuleOrName]
"""How a GGUF stores each of transformers' parameters. A `.bias` follows its `.weight`'s rule."""

USUAL_MODEL_TENSORS: TensorTable = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}


@dataclass(frozen=True)
class MtpBlocks:
    """Where a checkpoint has the blocks for multi-token prediction, which follow a GGUF's layers.

    In a name, `{layer}` counts from the model's first layer, and `{index}` from the first block.
    """

    count_field: str
    layer_prefix: str
    """What precedes the names of the tensors that any layer has."""
    tensors: TensorTable
    """The tensors that only such a block has, by their whole names."""


@dataclass(frozen=True, kw_only=True)
class GgufFamily:
    """How one type of transformers' models is stored in a GGUF."""

    architecture: str
    """The file's `general.architecture`."""
    model_type: str
    wrapper_type: str | None = None
    """The multimodal type to build, if transformers has no causal LM for the text model alone."""
    sized_parts: Sequence[str] = ()
    """The wrapper's other configs whose `out_hidden_size` has to be the text model's width."""
    model_class: str
    settings: Sequence[Setting]
    """Those beyond `config.COMMON_SETTINGS`. Each may use the fields of those before it."""
    layer_tensors: TensorTable
    """Without `model.layers.N.` and `blk.N.`. A layer need not have all of them."""
    model_tensors: TensorTable | None = None
    """Those outside the layers, if they are not `USUAL_MODEL_TENSORS`."""
    placed_tensors: Callable[[Fields], TensorTable] | None = None
    """Gives more top-level tensors, whose parameters' names depend on the config."""
    merged_tensors: Sequence[MergedTensor] = (MERGED_QKV,)
    """Tensors that some files have in place of several others."""
    mtp: MtpBlocks | None = None
    applies: Callable[[GgufDescription], bool] | None = None
    """Picks this family's files, if llama.cpp gives several types one architecture."""
    suits: Callable[[Fields], bool] | None = None
    """Picks this family's configs, if one type is written in several ways."""
    similar_types: Sequence[str] = ()
    """Other model types that are written as this one."""
    harmless_keys: Sequence[str] = ()
    """Keys that llama.cpp's converter writes, and that do not change the output."""
    spare_tensors: str | None = None
    """A pattern for the parameters that a file may have in layers that do not use them."""

    def outer_tensors(self, fields: Fields) -> TensorTable:
        """Return the tensors that a file has outside its layers."""
        placed = self.placed_tensors(fields) if self.placed_tensors else {}
        return {**(self.model_tensors or USUAL_MODEL_TENSORS), **placed}
