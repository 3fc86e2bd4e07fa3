"""Decides which of a model's weights are trained, and groups them into units."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.model.expert_lora import expert_stacks
from outsize.model.lora import Lora
from outsize.model.meta_model import MetaModel
from outsize.model.ops import UnsupportedModel
from outsize.model.traced_model import TracedModel
from outsize.model.training_model import TrainingModel
from outsize.train.unit_layout import Unit, UnitMember
from outsize.utils.integers import ceil_div, round_down, round_up

_TABLE_ROW_MULTIPLE = 16


class Units:
    """A model's weights, in units that are each loaded onto the device as a whole.

    Each block is a unit. Each table (an embedding or the head) is cut into units that are no larger
    than a block. Everything else is in the outer unit, which stays loaded throughout.

    Tied tensors appear once, under their canonical name.
    """

    def __init__(self, traced_model: TracedModel, lora: Lora | None, piece_bytes: int) -> None:
        self.traced_model = traced_model
        self.lora = lora
        self.piece_bytes = piece_bytes
        training_model = self.build_model()
        meta_model = training_model.meta_model
        self.ties = meta_model.ties()
        """For each name, all the names of the same tensor."""

        lora_names = lora.names() if lora else []
        self.matrix_names = [*traced_model.streamed, *lora_names]
        """The weights, trained or frozen, that the model sees only through a proxy."""
        self.vector_names = [] if lora else _trainable_names(meta_model, traced_model.whole)
        """The weights that are trained as plain tensors, such as norms and biases."""
        self.fixed_names = [name for name in traced_model.whole if name not in self.vector_names]
        """Buffers and frozen vectors, which are loaded once and are in no unit."""
        self.member_names = self._canonical_names([*self.matrix_names, *self.vector_names])
        """The canonical names of all tensors in the units."""
        trained_names = self._canonical_names(lora_names) or self.member_names
        self.trained = {name: meta_model.places[name].meta.shape for name in trained_names}
        """The shape of each trained tensor, by its canonical name."""
        self.head_name = self.canonical_name(training_model.head_weight)

        members = self._describe_members(meta_model)
        table_names = self._find_table_names(training_model)
        members_by_block: dict[str | None, list[UnitMember]] = defaultdict(list)
        for name, member in members.items():
            if name not in table_names:
                members_by_block[training_model.block_of(self.ties[name])].append(member)
        self.outer = self._make_unit(members_by_block[None])
        self.blocks = self._make_block_units(members_by_block)
        self.tables = {name: self._make_table_units(members[name]) for name in table_names}
        self.all = [self.outer]
        """Every unit, in the order of the plan and of a state file."""
        for table_units in self.tables.values():
            self.all += table_units
        self.all += self.blocks.values()

    def canonical_name(self, name: str) -> str:
        """Return the first of the names that are tied to `name`, which is often `name` itself."""
        return self.ties[name][0]

    def _canonical_names(self, names: Sequence[str]) -> list[str]:
        """Return the canonical names of `names` in order, with none repeated."""
        return list(dict.fromkeys(self.canonical_name(name) for name in names))

    def stored(self) -> dict[str, StoredTensor]:
        """Return where the files have each tensor, by its own name and by its canonical name."""
        stored = self.traced_model.stored
        by_canonical_name = {self.canonical_name(name): tensor for name, tensor in stored.items()}
        return by_canonical_name | stored

    def build_model(self) -> TrainingModel:
        """Build a new copy of the model on the meta device, with any LoRA layers attached."""
        meta_model = MetaModel(self.traced_model.config, self.traced_model.dtype, self.lora)
        return TrainingModel(meta_model)

    def _describe_members(self, meta_model: MetaModel) -> dict[str, UnitMember]:
        """Return a member for each whole tensor, which has no place in a unit yet."""
        # Weights stay packed only under LoRA. Otherwise they are trained from their values.
        packed_names = set()
        routed_names = set()
        if self.lora:
            packed_names = {name for name, tensor in self.stored().items() if _is_packed(tensor)}
            routed_names = set(expert_stacks(meta_model.model))
        return {
            name: UnitMember(
                name=name,
                first_row=0,
                shape=tuple(meta_model.places[name].meta.shape),
                dtype=meta_model.dtype_of(name),
                is_packed=name in packed_names,
                is_routed=name in routed_names,
            )
            for name in self.member_names
        }

    def _find_table_names(self, training_model: TrainingModel) -> list[str]:
        """Return the embeddings and the head, less any that must be loaded whole.

        A table can be loaded in parts if it serves only for lookups and logits, outside the blocks.
        """
        usage = self.traced_model.usage
        needed_whole: set[str] = set()
        for _, block_uses in usage.blocks:
            needed_whole.update(self.canonical_name(use.name) for use in usage.uses[block_uses])
        candidates = []
        for use in usage.uses:
            if use.kind == "lookup" or use.name == training_model.head_weight:
                candidates.append(use.name)
            else:
                needed_whole.add(self.canonical_name(use.name))
        names = [name for name in self._canonical_names(candidates) if name not in needed_whole]
        if self.head_name not in names:
            raise UnsupportedModel("It uses its head's weight for more than the logits.")
        return names

    def _make_unit(self, members: Sequence[UnitMember]) -> Unit:
        frozen = [member for member in members if member.name not in self.trained]
        trained = [member for member in members if member.name in self.trained]
        return Unit.lay_out(frozen, trained, self.piece_bytes)

    def _make_block_units(
        self, members_by_block: Mapping[str | None, list[UnitMember]]
    ) -> dict[str, Unit]:
        names = [name for name, _ in self.traced_model.usage.blocks]
        if not names or len(set(names)) < len(names):
            raise UnsupportedModel("It does not go through its blocks once each.")
        return {name: self._make_unit(members_by_block.get(name, [])) for name in names}

    def _make_table_units(self, table: UnitMember) -> list[Unit]:
        max_bytes = max(block.weights_bytes for block in self.blocks.values())
        return [self._make_unit([part]) for part in _split_table(table, max_bytes)]


def _trainable_names(meta_model: MetaModel, names: Sequence[str]) -> list[str]:
    """Return those of `names` that are parameters, and that the model does not freeze itself."""
    param_refs = meta_model.places
    return [
        name
        for name in names
        if param_refs[name].is_parameter and param_refs[name].meta.requires_grad
    ]


def _is_packed(tensor: StoredTensor) -> bool:
    return any(isinstance(extent, PackedExtent) for extent in tensor.extents)


def _split_table(table: UnitMember, max_bytes: int) -> Iterator[UnitMember]:
    """Cut a table between rows, into the fewest parts that fit `max_bytes`, of about equal size."""
    num_rows, width = table.shape
    row_bytes = width * table.dtype.itemsize
    max_rows = max(_TABLE_ROW_MULTIPLE, round_down(max_bytes // row_bytes, _TABLE_ROW_MULTIPLE))
    num_parts = ceil_div(num_rows, max_rows)
    part_rows = round_up(ceil_div(num_rows, num_parts), _TABLE_ROW_MULTIPLE)
    for first_row in range(0, num_rows, part_rows):
        shape = (min(part_rows, num_rows - first_row), width)
        yield table._replace(first_row=first_row, shape=shape)
