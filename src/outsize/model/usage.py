"""Which weights and caches a pass uses, and in which block."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from outsize.memory.cells import KVShape


class Use(NamedTuple):
    name: str
    kind: str  # "product", "lookup" or "whole"
    expert: int = 0
    share: float = 1.0


@dataclass
class Usage:
    uses: list[Use] = field(default_factory=list)
    blocks: list[tuple[str, slice]] = field(default_factory=list)
    """Each call of a block, with its stretch of `uses`."""
    kv: dict[int, KVShape] = field(default_factory=dict)
    kv_blocks: dict[int, int] = field(default_factory=dict)
    """The block that writes each layer of `kv`."""
    lent_layers: set[int] = field(default_factory=set)
    """Those whose keys another layer attends to."""
    has_alibi: bool = False

    @property
    def last_cut(self) -> int:
        """The last block with which a stage may begin. Blocks that share keys stay together."""
        if len(dict(self.blocks)) < len(self.blocks):
            return 0
        return min([len(self.blocks) - 1, *(self.kv_blocks[layer] for layer in self.lent_layers)])

    def of_stage(self, own: range, with_embeddings: bool) -> "Usage":
        """The first stage also has what comes before the blocks, and the last what comes after."""
        uses, blocks = list[Use](), []
        before, after = self.uses[: self.blocks[0][1].start], self.uses[self.blocks[-1][1].stop :]
        uses += [use for use in before if use.kind == "whole" or own.start == 0 or with_embeddings]
        for name, stretch in self.blocks[own.start : own.stop]:
            blocks.append((name, slice(len(uses), len(uses) + stretch.stop - stretch.start)))
            uses += self.uses[stretch]
        every, ours = (tuple(f"{name}." for name, _ in some) for some in (self.blocks, blocks))
        for use in after:  # those that only decode has come last, wherever they belong
            if use.name.startswith(ours) if use.name.startswith(every) else own.stop == len(self.blocks):
                uses.append(use)
        kv = {layer: shape for layer, shape in self.kv.items() if self.kv_blocks[layer] in own}
        return replace(self, uses=uses, blocks=blocks, kv=kv)
