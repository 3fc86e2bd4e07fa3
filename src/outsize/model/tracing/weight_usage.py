"""What a trace finds: which weights and KV layers a forward step uses, and in which block."""

from collections import Counter
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple, Self

from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.memory.kv_cache.slot_cache import SlotArrayId, SlotShape


class UseKind(StrEnum):
    """The ways to use a weight. It can be streamed if it is never used whole."""

    MATMUL = "product"
    LOOKUP = "lookup"
    WHOLE = "whole"


class WeightUse(NamedTuple):
    """One use of a weight, or of one matrix in a stack."""

    name: str
    kind: UseKind
    expert: int = 0
    share: float = 1.0
    """The share of tokens that are multiplied by it."""
    is_routed: bool = False
    """Whether it stands for all the experts of a stack, each of which has that share."""


class BlockCall(NamedTuple):
    """One call of a block, and which of the forward step's uses were made in it."""

    name: str
    uses: slice


class CacheWork(NamedTuple):
    """The arithmetic that a token does with one layer of the KV cache, or with one index."""

    flops_per_key: int = 0
    max_keys: int | None = None
    """How many keys sparse attention selects."""


@dataclass
class WeightUsage:
    """The record of one forward step."""

    uses: list[WeightUse] = field(default_factory=list)
    blocks: list[BlockCall] = field(default_factory=list)
    kv: dict[int, KVShape] = field(default_factory=dict)
    """In packed mode, the shape of each layer of the KV cache."""
    slot_arrays: dict[SlotArrayId, SlotShape] = field(default_factory=dict)
    """In packed mode, the recurrent states and the indexes."""
    kv_blocks: dict[int | SlotArrayId, str] = field(default_factory=dict)
    """The block that writes each layer of `kv`, and each of `slot_arrays`."""
    cache_work: dict[int | SlotArrayId, CacheWork] = field(default_factory=dict)
    """For the layers of `kv`, and the indexes among `slot_arrays`."""
    lent_layers: set[int] = field(default_factory=set)
    """The layers of `kv` whose keys another layer attends to."""
    has_alibi: bool = False
    uses_torch_matmul: bool = False
    """Whether the model's own code multiplies matrices, besides what outsize's kernels do."""

    @property
    def cache_names(self) -> set[int | SlotArrayId]:
        """The layers of `kv`, and the `slot_arrays`."""
        return {*self.kv, *self.slot_arrays}

    @property
    def streamed_names(self) -> list[str]:
        """The weights that are multiplied by or looked up, in the order of their first use."""
        return list(dict.fromkeys(use.name for use in self.uses if use.kind is not UseKind.WHOLE))

    @property
    def decoder_blocks(self) -> list[BlockCall]:
        """The blocks of the module list that does most.

        Some models have another list, of small modules that are not layers.
        """
        uses_by_list = Counter[str]()
        for block in self.blocks:
            uses_by_list[list_of(block.name)] += block.uses.stop - block.uses.start
        main_list = max(uses_by_list, key=uses_by_list.__getitem__, default="")
        return [block for block in self.blocks if list_of(block.name) == main_list]

    @property
    def last_cut(self) -> int:
        """The index of the last decoder block with which a pipeline stage may begin."""
        names = [block.name for block in self.decoder_blocks]
        if len(set(names)) < len(names):  # A block that runs twice cannot be in two stages.
            return 0
        # Blocks that share keys stay together.
        lenders = [names.index(self.kv_blocks[layer]) for layer in self.lent_layers]
        return min([len(names) - 1, *lenders])

    def of_stage(self, own_blocks: range, with_embeddings: bool) -> Self:
        """Return the part of the usage that falls to one pipeline stage.

        The first stage also has what comes before the decoder blocks, and the last what comes
        after them. A later stage has what comes before them too if it is `with_embeddings`.
        """
        decoder_blocks = self.decoder_blocks
        is_first = own_blocks.start == 0
        is_last = own_blocks.stop == len(decoder_blocks)

        uses = self.uses[: decoder_blocks[0].uses.start]
        if not is_first and not with_embeddings:
            uses = [use for use in uses if use.kind is UseKind.WHOLE]

        blocks = []
        for block in decoder_blocks[own_blocks.start : own_blocks.stop]:
            first_use = len(uses)
            uses += self.uses[block.uses]
            blocks.append(BlockCall(block.name, slice(first_use, len(uses))))

        all_prefixes = tuple(f"{block.name}." for block in decoder_blocks)
        own_prefixes = tuple(f"{block.name}." for block in blocks)
        for use in self.uses[decoder_blocks[-1].uses.stop :]:
            # The uses that only decode has come last, whichever block they belong to.
            is_in_block = use.name.startswith(all_prefixes)
            is_own = use.name.startswith(own_prefixes) if is_in_block else is_last
            if is_own:
                uses.append(use)

        own_names = {block.name for block in blocks}
        kv = {
            layer: shape for layer, shape in self.kv.items() if self.kv_blocks[layer] in own_names
        }
        slot_arrays = {
            array: shape
            for array, shape in self.slot_arrays.items()
            if self.kv_blocks[array] in own_names
        }
        return replace(self, uses=uses, blocks=blocks, kv=kv, slot_arrays=slot_arrays)


def list_of(block_name: str) -> str:
    """Return the name of the module list that a block is in."""
    return block_name.rpartition(".")[0]
