"""Decides whether a job drafts tokens with its model's own head for multi-token prediction."""

from collections.abc import Callable
from dataclasses import replace

from outsize.errors import InputError
from outsize.inference.startup.setup import Setup
from outsize.model import mtp
from outsize.model.compatibility import ExecutionMode
from outsize.planner.inputs import InferenceJob, ShardSpec
from outsize.planner.plan import Plan

WITH_HEAD = ShardSpec(has_mtp_head=True)
_MIN_AUTO_SPEEDUP = 1.1

PlanFor = Callable[[ShardSpec, InferenceJob], Plan]


def require_mtp_head(setup: Setup) -> None:
    """Refuse `--draft mtp` for a job that cannot use it."""
    if obstacle := _find_obstacle(setup):
        raise InputError(f"--draft mtp cannot be used, since {obstacle}. Use --draft auto.")


def _find_obstacle(setup: Setup) -> str | None:
    traced_model = setup.traced_model
    if not mtp.is_supported(traced_model.config):
        return (
            f"outsize runs the multi-token heads of {', '.join(mtp.SUPPORTED_TYPES)}, "
            f"and this model is of type {traced_model.config.model_type}"
        )
    if setup.bundle.has_weights and not traced_model.stores_mtp_head:
        return f"{setup.bundle.source.name} was saved without its multi-token head"
    if traced_model.mode is not ExecutionMode.PACKED or traced_model.depends_on_length:
        return "this model's config keeps it off the fast path"
    if (setup.options.ranks or 1) > 1:
        return "it works on one rank only"
    return None


def plan_with_or_without_head(setup: Setup, job: InferenceJob, plan_for: PlanFor) -> Plan:
    """Return a plan on one rank. `--draft auto` takes the head if one answer gains from it."""
    is_asked = setup.options.draft == "mtp"
    is_allowed = setup.options.draft == "auto" and job.speculates and job.may_chat
    if not is_asked and not (is_allowed and setup.traced_model.stores_mtp_head):
        return plan_for(ShardSpec(), job)
    if _find_obstacle(setup):
        return plan_for(ShardSpec(), job)

    alone = replace(job, rows=1, is_served=False)
    plain = plan_for(ShardSpec(), alone)
    draft_seconds = _share_of_a_step(setup) / plain.tokens_per_second
    drafting = replace(job, draft_seconds=draft_seconds, uses_mtp=True)
    with_head = plan_for(WITH_HEAD, drafting)
    if is_asked:
        return with_head
    if with_head.fits:
        drafting_alone = plan_for(WITH_HEAD, replace(drafting, rows=1, is_served=False))
        if drafting_alone.tokens_per_second >= _MIN_AUTO_SPEEDUP * plain.tokens_per_second:
            return replace(with_head, minimum=plain.minimum)
    return plan_for(ShardSpec(), job) if job.is_served else plain


def _share_of_a_step(setup: Setup) -> float:
    """Return the weights that one draft token takes, over those that one of the model's takes."""
    traced_model = setup.traced_model
    model_weights = traced_model.num_active_weights
    head_weights = setup.shard(WITH_HEAD).num_active_weights - model_weights
    output_weights = traced_model.vocabulary_size * traced_model.hidden_size
    return (head_weights + output_weights) / model_weights
