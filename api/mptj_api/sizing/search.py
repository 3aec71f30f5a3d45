"""The choice of a round's layout: the fastest that fits, and what to tell a job that can't fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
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
_NEAR_SIZES = 64
_FAR_STRIDE = 16
_LEANEST = Remedies(micro_batch_size=1, full_checkpointing=True)


class LayoutPlan(NamedTuple):
    deployment: Deployment
    choice: Choice

    @property
    def rests_on_layers(self) -> bool:
        """Whether the plan holds only if the model's layers can take a part of a row."""
        return self.deployment.context > 1 or self.choice.tiled


def fastest(job: Deployment, remedies: Remedies | None = None) -> LayoutPlan:
    """Return the fastest plan that fits. If none does, return the leanest, which is then tried.

    Tiled MLPs and activations in host memory come only after every layout has failed without them.
    """
    remedies = remedies or Remedies()
    if remedies.planned_bytes:
        job = replace(job, memory=min(job.memory, int(remedies.planned_bytes / USABLE_SHARE)))
    plans = [LayoutPlan(each, each.choose(remedies)) for each in _layouts(job)]
    if not any(plan.choice.fits for plan in plans):
        plans += [LayoutPlan(each, each.squeeze(choice)) for each, choice in plans]
    least = min(plan.choice.footprint.reserved for plan in plans)
    lean = [plan for plan in plans if plan.choice.footprint.reserved <= _AS_LEAN * least]
    return min([plan for plan in plans if plan.choice.fits] or lean, key=_doubted_seconds)


def can_do_without(job: Deployment, optimisation: Optimisation, remedies: Remedies) -> bool:
    """Return whether a round without an axis would fit, with no help from the host's memory."""
    choice = fastest(replace(job, without=job.without | {optimisation}), remedies).choice
    return choice.fits and not choice.offloaded_blocks


def least_bytes(job: Deployment) -> int:
    """Return the memory of the leanest plan that remedies could lead to."""
    return min(each.least_bytes(_LEANEST) for each in _layouts(job))


def can_fit(job: Deployment) -> bool:
    """Return whether `fastest` would find a plan that fits, at far less cost."""
    if job.state.total > job.memory or _misfit(job):
        return False
    room, remedies = USABLE_SHARE * job.memory, Remedies()
    return any(each.least_bytes(remedies) <= room for each in _layouts(job))


def fewest_workers(job: Deployment) -> int | None:
    """Return the fewest workers on which the whole job fits, if any number does.

    Trying every layout of every size would take many seconds. A few round sizes therefore decide
    whether any fits, and far above the least that holds the state only some sizes are tried.
    """
    multiple, gpus = job.spec.worker_multiple, job.spec.gpus_per_worker
    sizes = (replace(job, workers=n) for n in range(multiple, MAX_WORKERS + 1, multiple))
    hopeful = (size for size in sizes if size.state.total <= job.memory)
    near = list(islice(hopeful, _NEAR_SIZES))
    if near and can_fit(near[0]):
        return near[0].workers
    far = list(hopeful)
    a_head_each = math.lcm(multiple, job.shape.heads // math.gcd(job.shape.heads, gpus))
    probes = [size for unit in {multiple, a_head_each} for size in _sparse(near + far, unit)]
    enough = next(filter(can_fit, sorted(probes + far[-1:], key=lambda size: size.workers)), None)
    if enough is None:
        return None
    fewer = [*near, *(size for size in far if size.workers % _FAR_STRIDE == 0)]
    return next(filter(can_fit, (s for s in fewer if s.workers < enough.workers)), enough).workers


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
            each = replace(job, context=context, expert=expert)
            # Otherwise a replay could not move a rank's work to any other rank.
            if each.layout.nests or (asked.context_parallel and asked.expert_parallel):
                yield each


def _widths(asked: int | None, ranks: int, *, most: int) -> list[int]:
    return [asked] if asked else [n for n in range(1, min(ranks, most) + 1) if ranks % n == 0]


def _doubted_seconds(plan: LayoutPlan) -> float:
    layout = plan.deployment.layout
    return step_seconds(*plan) * _DOUBT ** ((layout.context > 1) + (layout.expert > 1))


def _sparse(sizes: list[Deployment], unit: int) -> list[Deployment]:
    """Return the sizes whose workers are `unit` times a power of two."""
    return [s for s in sizes if s.workers % unit == 0 and (s.workers // unit).bit_count() == 1]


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
    if expert > 1 and not shape.experts:
        return "This model has no experts. Leave out sharding.expertParallel."
    if expert > 1 and shape.spread_experts == 1:
        return (
            "sharding.expertParallel needs torch 2.13 or later, and a model that keeps a block's "
            "experts in shared tensors. Leave it out."
        )
    return None


def _shortfall(job: Deployment) -> str | None:
    """Say if weights, gradients and optimizer state alone can't fit."""
    state = job.state.total
    if state <= job.memory:
        return None
    return (
        f"Weights, gradients and optimizer state take {state / GIB:.1f} GiB a rank on "
        f"{job.workers} x {job.spec.gpus_per_worker} ranks, and each has "
        f"{job.memory / GIB:.1f} GiB. {_cure_for_state(job)}."
    )


def _cure_for_state(job: Deployment) -> str:
    """Name the workers or the sharding with which the whole job would fit."""
    sharding = job.spec.sharding
    offloaded = replace(job, spec=job.spec.but(sharding=sharding.but(cpu_offload=True)))
    offload = ", or set sharding.cpuOffload" * can_fit(offloaded)
    if fewest := fewest_workers(job):
        return f"It needs at least {fewest} workers{offload}"
    in_full = replace(job, spec=job.spec.but(sharding=sharding.but(strategy="full")))
    if sharding.strategy != "full" and (fewest := fewest_workers(in_full)):
        workers = "" if can_fit(in_full) else f" and use {fewest} workers"
        cure = f"set it to full{workers}{offload}"
        return f"No number of workers helps with this sharding.strategy: {cure}"
    is_stuck = replace(in_full, workers=MAX_WORKERS).state.total > job.memory
    why = ", since no expert is divided among ranks" * bool(job.shape.experts and is_stuck)
    return f"No number of workers is enough{why}: use larger GPUs{offload}"
