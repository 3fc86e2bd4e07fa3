"""The job that `outsize plan` is asked about, and the interface of whatever can plan it."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from outsize.options import Options
from outsize.planner.catalog.machines import Machine
from outsize.planner.plan import Plan
from outsize.planner.training.plan import TrainPlan
from outsize.tools.estimators.estimate import EngineEstimate
from outsize.train.config import LoopConfig, TrainConfig

AnyPlan = Plan | TrainPlan | EngineEstimate


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    """A job to plan. A length or a count that is None takes its default."""

    model: str
    options: Options = field(default_factory=Options)
    machine: Machine | None = None
    """The machine to plan for. None is this one."""
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    num_rows: int | None = None
    train_config: TrainConfig | None = None
    """With one, the job is training. Without, it is generation."""
    loop_config: LoopConfig = field(default_factory=LoopConfig)
    all_at_once: bool = False
    """Whether the rows must run together, even where fewer at a time would be as fast."""

    def with_options(self, **changes: Any) -> Self:
        """Return the same job with some of its options changed."""
        return replace(self, options=replace(self.options, **changes))

    def with_context(self, num_tokens: int) -> Self:
        """Return the same job with another context or, in training, another length of row."""
        if self.train_config:
            return replace(self, train_config=replace(self.train_config, seq_len=num_tokens))
        return self.with_options(context=num_tokens)

    def with_rows_at_once(self, num_rows: int) -> Self:
        """Return the same job with so many rows, which must all run together."""
        train_config = replace(self.train_config, batch=num_rows) if self.train_config else None
        return replace(self, num_rows=num_rows, train_config=train_config, all_at_once=True)

    def on_one_rank(self) -> Self:
        """Return the same job on a single GPU or process."""
        return self.with_options(ranks=1, parallel="auto")

    def with_split_of(self, plan: AnyPlan) -> Self:
        """Return the same job, split over ranks as `plan` is. That spares planning the search."""
        if not isinstance(plan, Plan):
            return self
        if plan.ranks > 1:
            return self.with_options(ranks=plan.ranks, parallel=plan.parallel)
        if plan.budget.vram:
            return self.with_options(ranks=1)
        return self


@dataclass(frozen=True)
class Outcome:
    """A plan, and how well it meets its request."""

    plan: AnyPlan
    fits: bool
    """Whether the plan fits, with all the rows running together if the request asks for that."""
    is_resident: bool
    """Whether it fits with nothing streamed, spilled or offloaded."""


class Estimator(Protocol):
    """Plans variations of one job: for outsize's generation, its training, or another engine."""

    context_limit: int
    """The longest sequence that a request may ask for, in tokens."""
    weights_bytes: int

    def attempt(self, request: PlanRequest) -> Outcome:
        """Plan a request, whether or not it fits. Raise `InputError` if the model rules it out."""
