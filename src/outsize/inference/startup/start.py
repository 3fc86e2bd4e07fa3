"""Carries out a plan: downloads the weights, allocates the memory, and starts the engine."""

from contextlib import ExitStack
from dataclasses import replace

from outsize.inference.engine import Engine
from outsize.inference.parallel.rank_pool import RankPool
from outsize.inference.startup.budget import require_feasible
from outsize.inference.startup.draft_model import DraftModel
from outsize.inference.startup.prompt_caching import open_prompt_cache
from outsize.inference.startup.rank_loader import load_shard
from outsize.inference.startup.setup import Setup
from outsize.planner.inputs import ShardSpec
from outsize.planner.plan import Plan
from outsize.planner.shortfall import describe_shortfall


def start_engine(
    setup: Setup, plan: Plan, ranks: RankPool, draft_model: DraftModel | None = None
) -> Engine:
    """Load the model on every rank of `plan`. The caller closes the engine."""
    require_feasible(setup, plan, describe_shortfall)
    if draft_model:
        draft_model.download()
    if ranks.are_started:
        engine = ranks.executor(setup).start(plan)
    else:
        setup.download()
        whole = ShardSpec(has_mtp_head=plan.layout.has_mtp_head)
        runner = load_shard(setup, whole, plan, setup.reporter)
        prompt_cache = open_prompt_cache(setup, runner)
        engine = Engine(runner, plan, setup.options, setup.reporter, prompt_cache=prompt_cache)

    if draft_model and plan.layout.draft and plan.layout.guesses:
        draft_plan = replace(plan.layout.draft, budget=plan.budget)
        with ExitStack() as on_failure:
            on_failure.callback(engine.close)
            proposer = draft_model.load(setup, draft_plan, engine.runner.device_context)
            engine.use_draft_model(proposer)
            on_failure.pop_all()
    return engine
