"""Finds the layers and the experts that --lora-targets names."""

from collections.abc import Sequence

from outsize.errors import InputError
from outsize.model.expert_lora import expert_stacks
from outsize.model.lora import Lora, LoraWeights, linear_modules
from outsize.model.meta_model import MetaModel
from outsize.model.traced_model import TracedModel
from outsize.train.config import TrainConfig


def choose_lora(traced_model: TracedModel, train_config: TrainConfig) -> Lora | None:
    """Return the adapter that --lora and --lora-targets describe, if any."""
    if not train_config.lora:
        return None
    model = MetaModel(traced_model.config, traced_model.dtype).model
    head = model.get_output_embeddings()
    streamed = set(traced_model.streamed)
    linears = [
        name
        for name, module in linear_modules(model).items()
        if module is not head and f"{name}.weight" in streamed
    ]
    stacks = [name for name in expert_stacks(model) if name in streamed]

    chosen: set[str] = set()
    for target in _with_fused_names(train_config.targets, linears):
        names = _find_target(target, linears, stacks)
        if not names:
            raise _unknown_target_error(target, linears, stacks)
        chosen.update(names)
    weights = LoraWeights(train_config.lora, train_config.alpha / train_config.lora)
    return Lora(
        modules={name: weights for name in linears if name in chosen},
        stacks={name: weights for name in stacks if name in chosen},
    )


def _with_fused_names(targets: Sequence[str], linears: Sequence[str]) -> Sequence[str]:
    """Take `gate_proj` and `up_proj` together as `gate_up_proj`, if the model has only that."""
    halves = ("gate_proj", "up_proj")
    if all(half in targets and not _ending_in(half, linears) for half in halves):
        return ["gate_up_proj" if target in halves else target for target in targets]
    return targets


def _find_target(target: str, linears: Sequence[str], stacks: Sequence[str]) -> Sequence[str]:
    """Return what one target stands for.

    A name means the linear layers that end in it or, only if there are none, the stacks that do. So
    `down_proj` is the shared expert's where there is one, and `experts.down_proj` the routed ones'.
    """
    if target == "all-linear":
        return linears
    if target == "everything":
        return [*linears, *stacks]
    if target == "experts":  # In a few models, each expert has linear layers of its own.
        return [name for name in (*linears, *stacks) if ".experts." in name]
    return _ending_in(target, linears) or _ending_in(target, stacks)


def _ending_in(target: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if name == target or name.endswith(f".{target}")]


def _unknown_target_error(target: str, linears: Sequence[str], stacks: Sequence[str]) -> InputError:
    known = [name.rpartition(".")[2] for name in linears]
    if stacks:
        known += ["experts", *(".".join(name.split(".")[-2:]) for name in stacks)]
    listed = ", ".join(dict.fromkeys(known))
    return InputError(
        f"--lora-targets has {target}, and the layers that can be adapted are {listed}."
    )
