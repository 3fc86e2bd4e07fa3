"""One forward and backward pass of training, in layer-major order.

All the micro-batches of a pass go through a unit while it is loaded. Each runs the model's own
forward in a greenlet, which pauses at every block and embedding. The paused calls are then made as
one node of one autograd graph, so the backward pass is layer-major too. A block keeps only its
inputs, and is recomputed when its turn comes in the backward pass. Where the plan has room, it also
keeps its matmuls' outputs, and only the cheap work between them is done again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from outsize.model.expert_lora import expert_stacks
from outsize.model.lazy_logits import LazyLogits
from outsize.model.ops import UnsupportedModel, WeightHooks, WeightProxy
from outsize.model.training_model import TrainingModel
from outsize.train.delta_rule import use_our_delta_rule
from outsize.train.experts import is_linear_in_down_proj, use_training_experts
from outsize.train.linear_ops import BufferedLinear, BufferedWeight, LinearOps
from outsize.train.loss import (
    LMHead,
    TableParts,
    TableRows,
    Tiling,
    row_losses,
    split_into_tiles,
)
from outsize.train.objectives import BackwardSettings
from outsize.train.offload.expert_loader import ExpertLoader
from outsize.train.offload.paused_call import (
    PausedCall,
    call_block,
    pause_at_block,
    pause_at_lookup,
    tensors_in,
)
from outsize.train.offload.stages import BlockStage, Gradients, KeptOutputs, LookupStage
from outsize.train.offload.unit_prefetcher import UnitBuffer, UnitLoad
from outsize.train.strategy import MicroBatch, seed_dropout
from outsize.train.unit_layout import Unit
from outsize.train.units import Units
from outsize.utils.greenlets import pausable

# With fewer inputs, a matmul takes hardly longer than saving and fetching its output.
_MIN_KEPT_MATMUL_INPUTS = 256


class LayerwisePass(WeightHooks):
    """Takes over a model's weights and blocks, and runs passes with one unit loaded at a time.

    `load_unit` gives the buffer in which a unit is loaded, for the length of a `with` block.
    `skippable_matmuls` names the weights whose outputs no gradient depends on, such as the last of
    a block. Those outputs are not computed again in the backward pass. `max_saved_bytes` has the
    room for each block that is to keep outputs beside its inputs.
    """

    def __init__(
        self,
        units: Units,
        training_model: TrainingModel,
        linear_ops: LinearOps,
        *,
        device: torch.device,
        on_gpu: bool,
        load_unit: Callable[[UnitLoad], AbstractContextManager[UnitBuffer]],
        skippable_matmuls: frozenset[str] = frozenset(),
        max_saved_bytes: Mapping[Unit, int] | None = None,
        tiling: Tiling = split_into_tiles,
    ) -> None:
        self._units = units
        self._training_model = training_model
        self._meta_model = training_model.meta_model
        self._linear_ops = linear_ops
        self._device = device
        self._load_unit = load_unit
        self._skippable_matmuls = skippable_matmuls
        self._max_saved_bytes = max_saved_bytes or {}
        self._head = LMHead(
            parts=partial(self._load_table, units.head_name, is_head=True),
            linear_ops=linear_ops,
            on_gpu=on_gpu,
            is_frozen=units.head_name not in units.trained,
            tiling=tiling,
        )
        # An input of each of our nodes, so that autograd visits them even if no other input of
        # theirs needs a gradient.
        self._anchor = torch.zeros((), device=device, requires_grad=True)
        self._bound_weights: dict[str, BufferedWeight] = {}
        self._block_forwards = {
            name: self._meta_model.blocks[name].forward for name in units.blocks
        }
        self._expert_loaders: dict[str, ExpertLoader] = {}
        self._seed: int | None = None
        self._is_recomputing = False
        self._has_backward = False
        self._kept: KeptOutputs | None = None  # Those of the block that is running.
        self._mixture_stacks: set[str] = set()  # The last stack of each mixture that can be kept.
        self._known_mixture: str | None = None  # That of the running one, if its output was kept.
        self._install_hooks()
        if not on_gpu:
            use_our_delta_rule(self._meta_model.model)

    def _install_hooks(self) -> None:
        """Make the model's matmuls, lookups, experts and blocks come to this pass."""
        meta_model = self._meta_model
        self.attach(meta_model.model)
        use_training_experts(meta_model.model)
        for name, module in expert_stacks(meta_model.model).items():
            if name.endswith(".down_proj") and is_linear_in_down_proj(module):
                module.forward = partial(self._run_mixture, name, module.forward)
                self._mixture_stacks.add(name)
        for name in self._units.matrix_names:
            param_ref = meta_model.places[name]
            dtype = meta_model.dtype_of(name)
            param_ref.put(WeightProxy(self, name, param_ref.meta.shape, dtype, self._device))
        for name in self._units.blocks:
            meta_model.blocks[name].forward = partial(pause_at_block, name)

    def run(
        self,
        micro_batches: Sequence[MicroBatch],
        outer_buffer: UnitBuffer,
        backward: BackwardSettings | None,
    ) -> torch.Tensor:
        """Return each row's summed cross-entropy, with the outer unit loaded in `outer_buffer`.

        Given `backward`, also add the gradients to the units' buffers. Given None, only evaluate.
        """
        self._has_backward = backward is not None
        self._seed = backward.dropout_seed if backward else None
        self._meta_model.model.train(self._seed is not None)
        with (
            torch.set_grad_enabled(backward is not None),
            torch.autograd.set_multithreading_enabled(False),
            self._binding(self._units.outer, outer_buffer),
        ):
            logits = self._run_forwards(micro_batches)
            bias = self._training_model.head.bias
            losses = row_losses(self._head, self._anchor, bias, micro_batches, logits)
            del logits  # They hold the last hidden states, which the backward pass does not need.
            if backward:
                backward.backpropagate(losses, micro_batches[0].first_row)
        return losses.detach()

    def _run_forwards(self, micro_batches: Sequence[MicroBatch]) -> list[LazyLogits]:
        """Run the model on all micro-batches side by side, one block or embedding at a time."""
        forward = self._training_model.forward
        functions = [partial(forward, micro_batch.input_ids) for micro_batch in micro_batches]
        first_rows = [micro_batch.first_row for micro_batch in micro_batches]
        with pausable(functions) as forwards:
            seed_dropout(self._device, self._seed, first_rows[0])
            # Each forward gives the call that it paused at, and in the end its logits.
            yielded = [each.switch() for each in forwards]
            while not forwards[0].dead:
                results = self._run_stage(yielded, first_rows)
                # Keep no reference to the inputs or the results, so that each is freed as soon as
                # its own forward is done with it.
                del yielded
                yielded = [each.switch(results.pop(0)) for each in forwards]
        return yielded

    def _run_stage(self, calls: Sequence[PausedCall], first_rows: Sequence[int]) -> list[Any]:
        """Make the call that every micro-batch has paused at, and return the result for each."""
        name = calls[0].name
        assert all(call.name == name for call in calls), (
            "the micro-batches of a pass go through the same blocks"
        )
        if name in self._block_forwards:
            unit = self._units.blocks[name]
            load_block = partial(self._load_block, unit)
            max_saved_bytes = self._max_saved_bytes.get(unit, 0) if self._has_backward else 0
            stage = BlockStage(calls, first_rows, load_block, self.run_block, max_saved_bytes)
            return stage.apply(self._anchor)
        parts = partial(self._load_table, self._units.canonical_name(name), is_head=False)
        return self._look_up(name, [call.args[0] for call in calls], parts)

    def run_block(
        self,
        call: PausedCall,
        first_row: int,
        kept: KeptOutputs,
        output_gradients: Gradients | None,
    ) -> Any:
        """Run one micro-batch's call of a block that is loaded, and return its result.

        Given a gradient for each tensor in the result, recompute the block and backpropagate them
        instead. The gradients of the inputs are then in their `grad`, and this returns None.
        """
        seed_dropout(self._device, self._seed, first_row, call.name)
        self._is_recomputing = output_gradients is not None
        self._kept = kept
        with torch.set_grad_enabled(self._is_recomputing), self._linear_ops.attention_mode:
            result = call_block(self._block_forwards[call.name], call)
        self._is_recomputing = False
        self._kept = None
        if output_gradients is None:
            return result
        _backpropagate(tensors_in(result), output_gradients)
        return None

    @contextmanager
    def _load_block(self, unit: Unit, backward: bool) -> Iterator[UnitBuffer]:
        """Load a block's unit, and give the model its weights."""
        with self._load_unit(UnitLoad(unit, backward)) as buffer, self._binding(unit, buffer):
            yield buffer

    def _load_table(self, name: str, backward: bool, *, is_head: bool) -> Iterator[TableRows]:
        """Load each unit of an embedding or the head in turn, and yield its rows."""
        needs_weights = is_head or not backward  # A lookup's gradient does not depend on them.
        for unit in self._units.tables[name]:
            with self._load_unit(UnitLoad(unit, backward, needs_weights)) as buffer:
                [member] = unit.members
                yield TableRows(
                    first_row=member.first_row,
                    weight=member.weight_in(buffer.weights),
                    gradient=member.gradient_in(buffer.gradients),
                )

    @contextmanager
    def _binding(self, unit: Unit, buffer: UnitBuffer) -> Iterator[None]:
        """Make the model use the unit's weights and gradients in `buffer`."""
        for member in unit.members:
            buffered = BufferedWeight(
                weight=member.weight_in(buffer.weights),
                gradient=member.gradient_in(buffer.gradients),
            )
            self._bound_weights[member.name] = buffered
            self._bind_vector(member.name, buffered)
            if member.is_routed and buffer.experts:
                self._expert_loaders[member.name] = buffer.experts
        yield
        for member in unit.members:
            del self._bound_weights[member.name]
            self._expert_loaders.pop(member.name, None)

    def _bind_vector(self, name: str, buffered: BufferedWeight) -> None:
        """Put a weight into its modules as a real tensor, if they hold no proxy for it."""
        aliases = [alias for alias in self._units.ties[name] if alias in self._units.vector_names]
        if not aliases:
            return
        vector = buffered.weight.detach().requires_grad_()
        vector.register_post_accumulate_grad_hook(partial(_move_gradient, buffered.gradient))
        for alias in aliases:
            self._meta_model.places[alias].put(vector)

    def _resolve(self, proxy: WeightProxy) -> BufferedWeight:
        """Return the loaded matrix that a proxy stands for, with its gradient."""
        name = self._units.canonical_name(proxy.name)
        if name in self._expert_loaders:
            self._expert_loaders[name].wait((name, proxy.expert))
        bound = self._bound_weights.get(name)
        if bound is None:
            raise UnsupportedModel(f"It uses {proxy.name} outside its block.")
        gradient = None if bound.gradient is None else _select_matrix(bound.gradient, proxy)
        return BufferedWeight(_select_matrix(bound.weight, proxy), gradient)

    def linear(
        self, x: torch.Tensor, weight: WeightProxy, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Carry out `F.linear` with a weight of a loaded unit."""
        buffered = self._resolve(weight)
        is_unused = weight.name in self._skippable_matmuls or weight.name == self._known_mixture
        known_output = None
        if self._kept and self._is_recomputing:
            known_output = self._kept.take(weight.name)
            if is_unused:
                known_output = x.new_zeros((*x.shape[:-1], len(buffered.weight)))
        output: torch.Tensor = BufferedLinear.apply(
            x, bias, self._anchor, self._linear_ops, buffered, known_output
        )
        if self._kept and not self._is_recomputing and self._is_worth_keeping(x, weight):
            self._kept.keep(weight.name, output)
        return output

    def _is_worth_keeping(self, x: torch.Tensor, weight: WeightProxy) -> bool:
        is_unused = weight.name in self._skippable_matmuls or weight.name in self._mixture_stacks
        return x.shape[-1] >= _MIN_KEPT_MATMUL_INPUTS and not is_unused

    def _run_mixture(
        self, stack: str, forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Run a module of experts. Keeping its output spares the matmuls with its last `stack`."""
        assert self._kept
        key = ("mixture", stack)
        kept_output = self._kept.take(key) if self._is_recomputing else None
        self._known_mixture = None if kept_output is None else stack
        output = forward(*args, **kwargs)
        self._known_mixture = None
        if kept_output is not None:
            output.detach().copy_(kept_output)
        elif not self._is_recomputing:
            self._kept.keep(key, output)
        return output

    def lookup(self, ids: torch.Tensor, weight: WeightProxy) -> torch.Tensor:
        """Carry out `F.embedding`, pausing for the other micro-batches if it needs units loaded."""
        if self._units.canonical_name(weight.name) in self._units.tables:
            return pause_at_lookup(weight.name, ids)
        buffered = self._resolve(weight)
        table = TableRows(first_row=0, weight=buffered.weight, gradient=buffered.gradient)
        [output] = self._look_up(weight.name, [ids], lambda backward: iter([table]))
        return output

    def _look_up(
        self, name: str, ids: Sequence[torch.Tensor], parts: TableParts
    ) -> list[torch.Tensor]:
        """Return the rows of the embedding `name` for each micro-batch's ids."""
        stage = LookupStage(
            ids,
            parts,
            padding_id=getattr(self._meta_model.places[name].module, "padding_idx", None),
            is_trained=self._units.canonical_name(name) in self._units.trained,
        )
        return stage.apply(self._anchor)

    def route(self, choices: torch.Tensor, weights: Sequence[WeightProxy]) -> list[int]:
        """Return how many of the router's `choices` ([tokens, top_k]) fall on each expert.

        This also starts to load the frozen experts that have any.
        """
        num_experts = weights[0].shape[0] if weights else None
        counts: list[int] = torch.bincount(choices.flatten())[:num_experts].tolist()
        names = [weight.name for weight in weights if weight.name in self._expert_loaders]
        if names:
            chosen = [expert for expert, count in enumerate(counts) if count]
            keys = [(name, expert) for name in names for expert in chosen]
            self._expert_loaders[names[0]].route(keys)
        return counts


def _select_matrix(tensor: torch.Tensor, proxy: WeightProxy) -> torch.Tensor:
    """Return the view of a weight or its gradient that has the proxy's expert and orientation."""
    matrix = tensor[proxy.expert] if tensor.ndim == 3 else tensor
    return matrix.T if proxy.transposed else matrix


def _backpropagate(outputs: Sequence[torch.Tensor], gradients: Gradients) -> None:
    """Run autograd from those outputs that both need a gradient and have been given one."""
    used_outputs = []
    used_gradients = []
    for output, gradient in zip(outputs, gradients, strict=True):
        if output.requires_grad and gradient is not None:
            used_outputs.append(output)
            used_gradients.append(gradient)
    torch.autograd.backward(used_outputs, used_gradients)


def _move_gradient(total: torch.Tensor | None, vector: torch.Tensor) -> None:
    """Move a vector's gradient into `total`, so that the micro-batches add up in float32."""
    assert total is not None and vector.grad is not None
    total += vector.grad
    vector.grad = None
