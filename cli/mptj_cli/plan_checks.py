"""What `mptj plan` checks whatever the pool: host memory, disk, and GPUs with no row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mptj_api.errors import BadInputError
from mptj_api.sizing import host
from mptj_api.sizing.hardware import GIB
from mptj_api.sizing.search import MAX_WORKERS
from mptj_api.sizing.shape import Shape
from mptj_api.spec import JobSpec
from mptj_api.spec.surprises import surprises


@dataclass(frozen=True)
class Check:
    text: str
    fits: bool = True


def parse_bytes(quantity: int | str, name: str) -> int:
    # This imports `kubernetes`, which is slow, and absent where only `make gpu` runs.
    from mptj_operator.state.quantities import amount

    try:
        return int(amount(quantity))
    except (ArithmeticError, ValueError) as error:
        raise BadInputError(
            f"{name} is {quantity!r}, and should be a size such as 512Gi."
        ) from error


def checks(spec: JobSpec, shape: Shape, disk_bytes: int | None) -> Iterator[Check]:
    """`disk_bytes` is the size of the output's volume, if that is known."""
    yield _host_memory(spec, shape)
    if spec.recovery.snapshots:
        yield _snapshots(spec, shape)
    if scratch := host.scratch_bytes(spec, shape):
        said = f"Disk of each worker: {_gib(scratch)} for the model from the Hub"
        yield _against_resources(spec, "ephemeral-storage", scratch, said, "use a model on a claim")
    yield _output(spec, shape, disk_bytes)
    ranks, rows = spec.workers * spec.gpus_per_worker, spec.training.batch_size
    share = math.ceil(rows / ranks)
    if not spec.training.global_batch_size:
        yield Check(
            f"The batch is chosen from the data, and this plan is for the largest, {rows} rows. "
            "`mptj prepare` shows the choice."
        )
    if rows < ranks:
        yield Check(
            f"{ranks - rows} of {ranks} GPUs get no row, and compute only padding. Raise "
            f"training.globalBatchSize to {ranks}, or use fewer GPUs."
        )
    elif rows % ranks:
        yield Check(
            f"{rows} rows don't divide among {ranks} GPUs, so {1 - rows / (share * ranks):.0%} of "
            f"the work is padding. A training.globalBatchSize of {share * ranks} takes as long."
        )
    yield from (Check(f"Warning: {surprise}") for surprise in surprises(spec))


def _gib(size: int) -> str:
    return f"{size / GIB:,.1f} GiB"


def _given(spec: JobSpec, resource: str) -> tuple[str, int] | None:
    """The field that bounds a worker's use, and its bytes. Only a request is sure to be there."""
    for kind, amounts in (("limits", spec.resources.limits), ("requests", spec.resources.requests)):
        if resource in amounts:
            field = f"resources.{kind}.{resource}"
            return field, parse_bytes(amounts[resource], field)
    return None


def _against_resources(spec: JobSpec, resource: str, need: int, said: str, cure: str) -> Check:
    enough = f"{math.ceil(need / GIB)}Gi"
    if (given := _given(spec, resource)) is None:
        return Check(f"{said}. To be sure of it, set resources.requests.{resource} to {enough}.")
    field, size = given
    if need <= size:
        return Check(f"{said}, of {_gib(size)}.")
    text = f"{said}, and {field} is {_gib(size)}. Raise that to {enough}{cure and f', or {cure}'}."
    return Check(text, fits=False)


def _host_memory(spec: JobSpec, shape: Shape) -> Check:
    """On the fewest workers that the job may have, where each holds the most."""

    def need(workers: int) -> int:
        return host.memory_bytes(spec.but(workers=workers), shape)

    least, cures = spec.least_workers, []
    if given := _given(spec, "memory"):
        enough = (n for n in range(least, MAX_WORKERS + 1) if need(n) <= given[1])
        cures += [f"use at least {fewest} workers"] if (fewest := next(enough, None)) else []
    cures += ["turn off sharding.cpuOffload"] if spec.sharding.cpu_offload else []
    when = f", with {least} of them" if least < spec.workers else ""
    said = f"Host memory of each worker{when}: {_gib(need(least))}"
    return _against_resources(spec, "memory", need(least), said, ", or ".join(cures))


def _snapshots(spec: JobSpec, shape: Shape) -> Check:
    """The job runs without them, so it fits either way."""

    def need(workers: int) -> tuple[int, int]:
        sized = spec.but(workers=workers)
        own = host.snapshot_memory_bytes(sized, shape)
        return own + host.memory_bytes(sized, shape), own

    total, own = max(map(need, range(spec.least_workers, spec.workers + 1)))
    said, enough = f"Snapshots: {_gib(own)} more on each worker", f"{math.ceil(total / GIB)}Gi"
    if (given := _given(spec, "memory")) is None:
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
