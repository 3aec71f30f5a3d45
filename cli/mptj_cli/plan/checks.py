"""What `mptj plan` checks besides the GPUs' memory: host memory, disk, and GPUs with no row."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from mptj_api.sizing import host, search
from mptj_api.sizing.hardware import GIB
from mptj_api.sizing.memory import Deployment
from mptj_api.sizing.shape import Shape
from mptj_api.spec import JobSpec
from mptj_api.spec.surprises import surprises
from mptj_cli.plan import cases

_SIZES_TRIED = 8
"""How many of the sizes that hold the state are planned, to find one that suits the host."""


@dataclass(frozen=True)
class Check:
    text: str
    fits: bool = True


def checks(
    spec: JobSpec, shape: Shape, jobs: dict[str, Deployment], disk_bytes: int | None
) -> Iterator[Check]:
    """Check the job in these pools. `disk_bytes` is the size of the output's volume, if known."""
    fitting = {pool: job for pool, job in jobs.items() if cases.fits(job)}
    of_host = [
        _host_memory(alike, where) for where, alike in _grouped(fitting or jobs, cases.host_bytes)
    ]
    one_is_enough = any(check.fits for check in of_host)
    yield from (replace(check, fits=one_is_enough) for check in of_host)
    if spec.recovery.snapshots:
        sizes = (size for job in fitting.values() for size in cases.ends(job))
        yield _snapshots(spec, shape, max(map(cases.offloaded_bytes, sizes), default=0))
    if scratch := host.scratch_bytes(spec, shape):
        said = f"Disk of each worker: {_gib(scratch)} for the model from the Hub"
        yield _against_resources(spec, "ephemeral-storage", scratch, said, "use a model on a claim")
    yield _output(spec, shape, disk_bytes)
    if not spec.training.global_batch_size:
        yield Check(
            "The batch is chosen from the data, and this plan is for the largest, "
            f"{spec.training.batch_size} rows. `mptj prepare` shows the choice."
        )
    for where, (job, *_) in _grouped(fitting, lambda job: search.fastest(job).deployment.context):
        yield from _padding(job, where)
    yield from (Check(f"Warning: {surprise}") for surprise in surprises(spec))


def _grouped(
    jobs: dict[str, Deployment], key: Callable[[Deployment], Hashable]
) -> Iterator[tuple[str, list[Deployment]]]:
    """Yield the jobs that share a key. If pools differ in it, words name each group's pools."""
    groups: dict[Hashable, list[str]] = {}
    for pool, job in jobs.items():
        groups.setdefault(key(job), []).append(pool)
    for pools in groups.values():
        yield f" in {', '.join(pools)}" * (len(groups) > 1), [jobs[pool] for pool in pools]


def _padding(job: Deployment, where: str) -> Iterator[Check]:
    layout, rows = search.fastest(job).deployment.layout, job.spec.training.batch_size
    even = layout.rows_per_share(rows) * layout.data
    if rows < layout.data:
        yield Check(
            f"{(layout.data - rows) * layout.context} of {layout.ranks} GPUs{where} get no row, "
            f"and compute only padding. Raise training.globalBatchSize to {even}, or use fewer "
            "GPUs."
        )
    elif rows < even:
        groups = f" groups of {layout.context}" * (layout.context > 1)
        yield Check(
            f"{rows} rows don't divide among {layout.data}{groups} GPUs{where}, so "
            f"{1 - rows / even:.0%} of the work is padding. A training.globalBatchSize of {even} "
            "takes as long."
        )


def _gib(size: int) -> str:
    return f"{size / GIB:,.1f} GiB"


def _against_resources(spec: JobSpec, resource: str, need: int, said: str, cure: str) -> Check:
    enough = f"{math.ceil(need / GIB)}Gi"
    if (given := cases.given_bytes(spec, resource)) is None:
        return Check(f"{said}. To be sure of it, set resources.requests.{resource} to {enough}.")
    field, size = given
    if need <= size:
        return Check(f"{said}, of {_gib(size)}.")
    text = f"{said}, and {field} is {_gib(size)}. Raise that to {enough}{cure and f', or {cure}'}."
    return Check(text, fits=False)


def _host_memory(alike: list[Deployment], where: str) -> Check:
    """Check the host memory of a job in pools where it needs the same."""
    job, spec = alike[0], alike[0].spec
    need, least = cases.host_bytes(job), spec.least_workers
    when = f", with {least} of them" if least < spec.workers else ""
    said = f"Host memory of each worker{where}{when}: {_gib(need)}"
    if offloaded := need - cases.host_bytes(job, offloaded=False):
        said += f", including {_gib(offloaded)} of blocks' inputs"
    cures = [] if cases.fits_host(job) else _host_cures(alike)
    return _against_resources(spec, "memory", need, said, ", or ".join(cures))


def _host_cures(alike: list[Deployment]) -> list[str]:
    """Return the changes with which the job fits both its host and the GPUs of some pool."""
    spec, cures = alike[0].spec, []

    def helps(changed: Deployment) -> bool:
        return cases.fits(changed) and cases.fits_host(changed)

    sizes = range(spec.least_workers, search.MAX_WORKERS + 1, spec.worker_multiple)
    hopeful = (n for n in sizes if cases.fits_host(cases.on_at_least(alike[0], n), offloaded=False))
    tried = islice(hopeful, _SIZES_TRIED)
    enough = (n for n in tried if any(helps(cases.on_at_least(job, n)) for job in alike))
    if fewest := next(enough, None):
        cures.append(f"use at least {fewest} workers")
    on_gpus = spec.but(sharding=spec.sharding.but(cpu_offload=False))
    if spec.sharding.cpu_offload and any(helps(cases.with_spec(job, on_gpus)) for job in alike):
        cures.append("turn off sharding.cpuOffload")
    return cures


def _snapshots(spec: JobSpec, shape: Shape, offloaded: int) -> Check:
    """Check the room for snapshots. The job runs without them, so it fits either way."""

    def need(workers: int) -> tuple[int, int]:
        sized = spec.but(workers=workers)
        own = host.snapshot_memory_bytes(sized, shape)
        return own + host.memory_bytes(sized, shape) + offloaded, own

    total, own = max(map(need, range(spec.least_workers, spec.workers + 1)))
    said, enough = f"Snapshots: {_gib(own)} more on each worker", f"{math.ceil(total / GIB)}Gi"
    if (given := cases.given_bytes(spec, "memory")) is None:
        return Check(f"{said}. With them, request {enough}.")
    field, size = given
    if total <= size:
        return Check(f"{said}, {_gib(total)} in all.")
    if "limits" not in field:
        return Check(f"{said}. To be sure of it, raise {field} to {enough}.")
    cost = "a fault would cost the steps since the last checkpoint"
    return Check(f"{said}. They would be off, and {cost}: raise {field} to {enough}.")


def _output(spec: JobSpec, shape: Shape, disk_bytes: int | None) -> Check:
    need, kept = host.output_bytes(spec, shape), spec.output.keep_checkpoints
    said = (
        f"Output folder: {_gib(need)} for {host.kept_checkpoints(spec)} checkpoints and the model"
    )
    if disk_bytes is None:
        return Check(f"{said}.")
    if need <= disk_bytes:
        return Check(f"{said}, of {_gib(disk_bytes)}.")
    fewer = ", or lower output.keepCheckpoints" if kept > 1 else ""
    return Check(f"{said}, and --disk is {_gib(disk_bytes)}. Use a larger one{fewer}.", fits=False)
