"""Which weights and caches a pass uses, and in which block."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from outsize.memory.kv_cache.kv_layout import KVShape


class WeightUse(NamedTuple):
    name: str
    kind: str  # "product", "lookup" or "whole"
    expert: int = 0
    share: float = 1.0


@dataclass
class WeightUsage:
    uses: list[WeightUse] = field(default_factory=list)
    blocks: list[tuple[str, slice]] = field(default_factory=list)
    """Each call of a block, with its stretch of `uses`."""
    kv: dict[int, KVShape] = field(default_factory=dict)
    kv_blocks: dict[int, str] = field(default_factory=dict)
    """The block that writes each layer of `kv`."""
    lent_layers: set[int] = field(default_factory=set)
    """Those whose keys another layer attends to."""
    has_alibi: bool = False

    @property
    def stack(self) -> list[tuple[str, slice]]:
        """The blocks of the list that does most. Some models have another, of small modules that are not layers."""
        sizes = Counter[str]()
        for name, stretch in self.blocks:
            sizes[name.rpartition(".")[0]] += stretch.stop - stretch.start
        main = max(sizes, key=sizes.__getitem__, default="")
        return [block for block in self.blocks if block[0].rpartition(".")[0] == main]

    @property
    def last_cut(self) -> int:
        """The last block of the stack with which a stage may begin. Blocks that share keys stay together."""
        names = [name for name, _ in self.stack]
        if len(set(names)) < len(names):
            return 0
        return min(
            [len(names) - 1, *(names.index(self.kv_blocks[layer]) for layer in self.lent_layers)]
        )

    def of_stage(self, own: range, with_embeddings: bool) -> "WeightUsage":
        """The first stage also has what comes before the stack, and the last what comes after."""
        stack, blocks = self.stack, []
        before, after = self.uses[: stack[0][1].start], self.uses[stack[-1][1].stop :]
        uses = [use for use in before if use.kind == "whole" or own.start == 0 or with_embeddings]
        for name, stretch in stack[own.start : own.stop]:
            blocks.append((name, slice(len(uses), len(uses) + stretch.stop - stretch.start)))
            uses += self.uses[stretch]
        every, ours = (tuple(f"{name}." for name, _ in some) for some in (stack, blocks))
        for use in after:  # those that only decode has come last, wherever they belong
            if use.name.startswith(ours) if use.name.startswith(every) else own.stop == len(stack):
                uses.append(use)
        kv = {
            layer: shape for layer, shape in self.kv.items() if f"{self.kv_blocks[layer]}." in ours
        }
        return replace(self, uses=uses, blocks=blocks, kv=kv)
