"""A job as `plan` is told it, and whoever can plan it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

from outsize.options import Options
from outsize.planner.catalog.machines import Machine
from outsize.planner.plan import Plan
from outsize.planner.training.plan import TrainPlan
from outsize.tools.estimators.estimate import EngineEstimate
from outsize.train.config import LoopConfig, TrainConfig


@dataclass(frozen=True)
class PlanRequest:
    model: str
    options: Options = field(default_factory=Options)
    machine: Machine | None = None
    """None is this one."""
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    rows: int | None = None
    train_config: TrainConfig | None = None
    """With one, the job is training."""
    loop_config: LoopConfig = field(default_factory=LoopConfig)
    all_at_once: bool = False
    """Whether the rows are to run together, even where fewer would be as fast."""

    def changed(self, **options: Any) -> Self:
        return replace(self, options=replace(self.options, **options))

    def with_context(self, num_tokens: int) -> Self:
        if self.train_config:
            return replace(self, train_config=replace(self.train_config, seq_len=num_tokens))
        return self.changed(context=num_tokens)

    def with_rows(self, rows: int) -> Self:
        train_config = self.train_config and replace(self.train_config, batch=rows)
        return replace(self, rows=rows, train_config=train_config, all_at_once=True)

    def settled(self, plan: "AnyPlan") -> Self:
        """With the plan's split, which spares later plans the search for one."""
        if not isinstance(plan, Plan) or plan.ranks == 1:
            return self.changed(ranks=1) if isinstance(plan, Plan) and plan.budget.vram else self
        return self.changed(ranks=plan.ranks, parallel=plan.parallel)


AnyPlan = Plan | TrainPlan | EngineEstimate


class Outcome(NamedTuple):
    plan: AnyPlan
    fits: bool
    is_resident: bool
    """Whether it fits with nothing streamed, spilled or offloaded."""


class Estimator(Protocol):
    """outsize's generation, its training, or another engine."""

    context_limit: int
    weights_bytes: int

    def attempt(self, plan_request: PlanRequest) -> Outcome: ...
