"""What to change in a job that does not fit its GPUs. Each cure has been planned, and fits."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

from mptj_api.sizing import search
from mptj_api.sizing.hardware import GIB
from mptj_api.sizing.memory import USABLE_SHARE, Deployment
from mptj_cli.plan import cases

_SHORTEST_ROW = 2


def advice(job: Deployment) -> str | None:
    """Say what to do if the job does not fit, at its full size or at a smaller one."""
    if refusal := search.refusal(job):
        return refusal
    if (misfit := cases.largest_misfit(job)) is None:
        return None
    if misfit < job.workers:
        workers = f"{misfit} worker{'s' * (misfit > 1)}"
        return f"It does not fit on {workers}. Raise minWorkers to {misfit + 1}."
    room = USABLE_SHARE * job.memory - search.fastest(job).choice.footprint.headroom
    problem = f"The peak is above the {max(room, 0) / GIB:.1f} GiB that this job can count on."
    if cures := list(_single_cures(job)) or list(_joint_cure(job)):
        return f"{problem} To fit, {', or '.join(cures)}."
    return f"{problem} No number of workers and no setting is enough for these GPUs."


def _helps(job: Deployment, changed: Deployment) -> bool:
    """Whether the changed job fits its GPUs, and does not outgrow a host that was large enough."""
    if not cases.fits(changed):
        return False
    return not cases.fits_host(job, offloaded=False) or cases.fits_host(changed)


def _single_cures(job: Deployment) -> Iterator[str]:
    yield from _other_size(job)
    asked = job.spec.training.micro_batch_size or 1
    if rows := _largest(range(1, asked), lambda n: _helps(job, _with_micro_batch(job, n))):
        yield f"lower training.microBatchSize to {rows}"
    for cure, change in _other_sharding(job).items():
        if _helps(job, _with_sharding(job, change)):
            yield cure
    shorter = range(_SHORTEST_ROW, job.spec.data.sequence_length)
    if length := _largest(shorter, lambda n: _helps(job, _with_length(job, n))):
        yield f"shorten data.sequenceLength to {length}"


def _joint_cure(job: Deployment) -> Iterator[str]:
    """Yield the first few changes that fit together, where no change is enough alone."""
    changed, made = job, []
    if (job.spec.training.micro_batch_size or 1) > 1:
        changed, made = _with_micro_batch(job, 1), ["lower training.microBatchSize to 1"]
    changes = iter(_other_sharding(job).items())
    while not _helps(job, changed):
        if made and (size := next(_other_size(changed), None)):
            made.append(size)
            break
        if (following := next(changes, None)) is None:
            return
        changed, made = _with_sharding(changed, following[1]), [*made, following[0]]
    yield " and ".join(made)


def _other_size(job: Deployment) -> Iterator[str]:
    if (fewest := search.fewest_workers(job)) is None:
        return
    if _helps(job, cases.with_spec(job, job.spec.but(workers=fewest, min_workers=None))):
        is_elastic = (job.spec.min_workers or fewest) < fewest
        yield f"set workers and minWorkers to {fewest}" if is_elastic else f"use {fewest} workers"


def _other_sharding(job: Deployment) -> dict[str, dict[str, object]]:
    """Return the changes to `sharding` that may save memory, by their wording."""
    now = job.spec.sharding
    changes: dict[str, tuple[str, object]] = {
        "set sharding.activationCheckpointing to auto": ("activation_checkpointing", "auto"),
        "leave out sharding.contextParallel": ("context_parallel", None),
        "leave out sharding.expertParallel": ("expert_parallel", None),
        "set sharding.strategy to full": ("strategy", "full"),
        "set sharding.cpuOffload": ("cpu_offload", True),
    }
    return {
        cure: {name: value}
        for cure, (name, value) in changes.items()
        if getattr(now, name) not in (value, "full")  # Neither `full` can be bettered.
    }


def _largest(values: range, helps: Callable[[int], bool]) -> int | None:
    """Return the largest value that helps, given that smaller values need less memory."""
    helping = bisect_left(values, True, key=lambda value: not helps(value))
    return values[helping - 1] if helping else None


def _with_micro_batch(job: Deployment, rows: int) -> Deployment:
    return cases.with_spec(job, job.spec.but(training=job.spec.training.but(micro_batch_size=rows)))


def _with_length(job: Deployment, length: int) -> Deployment:
    return cases.with_spec(job, job.spec.but(data=job.spec.data.but(sequence_length=length)))


def _with_sharding(job: Deployment, change: dict[str, object]) -> Deployment:
    return cases.with_spec(job, job.spec.but(sharding=job.spec.sharding.model_copy(update=change)))
