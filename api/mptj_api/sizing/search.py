"""The choice of a round's layout: the fastest that fits, and what to tell a job that can't fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mptj_api.protocol.down import Optimisation, Remedies
from mptj_api.sizing.cost import step_seconds
from mptj_api.sizing.hardware import GIB, Gpu
from mptj_api.sizing.memory import USABLE_SHARE, Choice, Deployment
from mptj_api.sizing.shape import Shape
from mptj_api.spec import JobSpec
from mptj_api.spec.presets import BYTE_TOKENIZER, BYTE_VOCABULARY, preset_config

MAX_WORKERS = 1024
_DOUBT = 1.15
"""Each further axis must gain so much by the estimate, which is rough, to be taken for speed."""
_AS_LEAN = 1.02
_LEANEST = Remedies(micro_batch_size=1, full_checkpointing=True)


class Plan(NamedTuple):
    deployment: Deployment
    choice: Choice


def fastest(job: Deployment, remedies: Remedies | None = None) -> Plan:
    """Return the fastest plan that fits. If none does, return the leanest, which is then tried.

    Tiled MLPs and activations in host memory come only after every layout has failed without them.
    """
    remedies = remedies or Remedies()
    if remedies.planned_bytes:
        job = replace(job, memory=min(job.memory, int(remedies.planned_bytes / USABLE_SHARE)))
    plans = [Plan(each, each.choose(remedies)) for each in _layouts(job)]
    if not any(plan.choice.fits for plan in plans):
        plans += [Plan(each, each.squeeze(choice)) for each, choice in plans]
    least = min(plan.choice.footprint.reserved for plan in plans)
    lean = [plan for plan in plans if plan.choice.footprint.reserved <= _AS_LEAN * least]
    return min([plan for plan in plans if plan.choice.fits] or lean, key=_doubted_seconds)


def least_bytes(job: Deployment) -> int:
    """Return the memory of the leanest plan that remedies could lead to."""
    return min(_least_in(each, _LEANEST) for each in _layouts(job))


def fewest_workers(job: Deployment) -> int | None:
    """Return the fewest workers on which the whole job fits, if any number does."""
    sizes = (replace(job, workers=n) for n in range(1, MAX_WORKERS + 1))
    hopeful = (size for size in sizes if size.state.total <= job.memory and not _misfit(size))
    return next((size.workers for size in hopeful if _can_fit(size)), None)


def refusal(job: Deployment) -> str | None:
    """Say why and what to do, if no round of this job could take a step."""
    return _misfit(job) or _shortfall(job)


def state_shortfall(spec: JobSpec, gpu: Gpu, workers: int) -> str | None:
    """Say from the spec alone if the state can't fit. None also where only the trainer can tell."""
    if spec.model.preset is None:
        return None
    overrides = spec.model.config
    if spec.model.tokenizer not in (None, BYTE_TOKENIZER):
        overrides = {"vocab_size": BYTE_VOCABULARY} | overrides  # A lower bound.
    try:
        shape = Shape.of(preset_config(spec.model.preset, overrides))
        return _shortfall(Deployment(spec, shape, spec.precision.mode, workers, gpu.memory_bytes))
    except (ArithmeticError, TypeError, ValueError):
        return None  # The trainer names the bad override.


def _layouts(job: Deployment) -> Iterator[Deployment]:
    """Yield the job in each layout that the spec and the model allow, the narrowest first."""
    asked, shape, layout = job.spec.sharding, job.shape, job.layout
    splits = shape.splits_rows and Optimisation.CONTEXT_PARALLEL not in job.without
    spreads = shape.spread_experts if Optimisation.EXPERT_PARALLEL not in job.without else 1
    contexts = _widths(asked.context_parallel, layout.ranks, most=shape.heads if splits else 1)
    for context in contexts:
        for expert in _widths(asked.expert_parallel, layout.shards, most=spreads):
            yield replace(job, context=context, expert=expert)


def _widths(asked: int | None, ranks: int, *, most: int) -> list[int]:
    return [asked] if asked else [n for n in range(1, min(ranks, most) + 1) if ranks % n == 0]


def _doubted_seconds(plan: Plan) -> float:
    layout = plan.deployment.layout
    return step_seconds(*plan) * _DOUBT ** ((layout.context > 1) + (layout.expert > 1))


def _least_in(deployment: Deployment, remedies: Remedies) -> int:
    cramped = replace(deployment, memory=0)
    return cramped.squeeze(cramped.choose(remedies)).footprint.reserved


def _can_fit(job: Deployment) -> bool:
    widest_first = reversed(list(_layouts(job)))
    return any(_least_in(each, Remedies()) <= USABLE_SHARE * job.memory for each in widest_first)


def _misfit(job: Deployment) -> str | None:
    """Say if the spec sets a width that the ranks or the model can't take."""
    asked, shape, layout = job.spec.sharding, job.shape, job.layout
    context, expert = asked.context_parallel or 1, asked.expert_parallel or 1
    for name, width, ranks in (
        ("context", context, layout.ranks),
        ("expert", expert, layout.shards),
    ):
        if ranks % width:
            return (
                f"sharding.{name}Parallel is {width}, which does not divide {ranks} ranks. Leave "
                "it out, and each round chooses a width."
            )
    if context > 1 and not shape.splits_rows:
        return (
            "This model's rows can't be split among ranks: a small copy of it gave other results "
            "that way. Leave out sharding.contextParallel."
        )
    if expert > 1 and shape.spread_experts == 1:
        return (
            "sharding.expertParallel needs a mixture whose experts transformers stacks, and torch "
            "2.13 or later. Leave it out."
        )
    return None


def _shortfall(job: Deployment) -> str | None:
    """Say if weights, gradients and optimizer state alone can't fit."""
    state = job.state.total
    if state <= job.memory:
        return None
    if fewest := fewest_workers(job):
        cure = f"It needs at least {fewest} workers"
    elif job.spec.sharding.strategy != "full":
        cure = "No number of workers helps with this sharding.strategy: set it to full"
    else:
        cure = "No number of workers is enough: use larger GPUs"
    return (
        f"Weights, gradients and optimizer state take {state / GIB:.1f} GiB a rank on "
        f"{job.workers} x {job.spec.gpus_per_worker} ranks, and each has "
        f"{job.memory / GIB:.1f} GiB. {cure}, or set sharding.cpuOffload."
    )
