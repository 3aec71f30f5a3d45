"""The cases that a job is planned for: each pool, each size, and the variants that it may need."""

from dataclasses import replace

from mptj_api.errors import BadInputError
from mptj_api.sizing import host, search
from mptj_api.sizing.hardware import Gpu
from mptj_api.sizing.memory import Deployment
from mptj_api.sizing.shape import Shape
from mptj_api.spec import JobSpec

FALLBACK, MARKERS = "fallback", "+ markers"


def by_pool(spec: JobSpec, shape: Shape, pools: dict[str, Gpu]) -> dict[str, Deployment]:
    """Return the job at its full size in each pool that has its precision."""
    packed = may_pack_chats(spec)
    return {
        name: Deployment(spec, shape, mode, spec.workers, gpu.memory_bytes, packed=packed)
        for name, gpu in pools.items()
        if (mode := spec.precision.mode_on(has_fp8=gpu.fp8))
    }


def may_pack_chats(spec: JobSpec) -> bool:
    """Return whether rows may hold several chats. Only the data can tell for sure."""
    return spec.data.packing and spec.data.format in ("auto", "chat")


def variants(job: Deployment) -> dict[str, Deployment]:
    """Return the job after a fallback to FP32, and with LoRA training markers' rows too."""
    found, lora = {}, job.shape.lora
    if job.mode != "fp32" and job.spec.precision.fallback == "fp32":
        found[FALLBACK] = replace(job, mode="fp32")
    if lora and not lora.trains_embeddings:  # Only the base's weights can tell.
        shape = replace(job.shape, lora=replace(lora, trains_markers=True))
        found[MARKERS] = replace(job, shape=shape)
    return found


def ends(job: Deployment) -> list[Deployment]:
    """Return the job at its full size and, if it is elastic, at its least."""
    return [replace(job, workers=n) for n in dict.fromkeys((job.workers, job.spec.least_workers))]


def with_spec(job: Deployment, spec: JobSpec) -> Deployment:
    return replace(job, spec=spec, workers=spec.workers)


def on_at_least(job: Deployment, workers: int) -> Deployment:
    """Return the job with no round on fewer workers than these."""
    return with_spec(job, job.spec.but(workers=max(workers, job.workers), min_workers=workers))


def largest_misfit(job: Deployment) -> int | None:
    """Return the most workers that a round may have and whose GPUs the job does not fit."""
    sizes = range(job.workers, job.spec.least_workers - 1, -1)
    return next((n for n in sizes if not search.can_fit(replace(job, workers=n))), None)


def fits(job: Deployment) -> bool:
    """Return whether the job fits its GPUs on every number of workers that it may have."""
    return all(map(search.can_fit, ends(job))) and largest_misfit(job) is None


def offloaded_bytes(size: Deployment) -> int:
    """Return the blocks' inputs that a worker's ranks keep in host memory."""
    choice = search.fastest(size).choice
    return size.spec.gpus_per_worker * choice.offloaded_bytes if choice.fits else 0


def host_bytes(job: Deployment, *, offloaded: bool = True) -> int:
    """Return the host memory of the fullest worker, without snapshots."""
    return max(
        host.memory_bytes(job.spec.but(workers=size.workers), job.shape)
        + (offloaded_bytes(size) if offloaded else 0)
        for size in ends(job)
    )


def fits_host(job: Deployment, *, offloaded: bool = True) -> bool:
    given = given_bytes(job.spec, "memory")
    return given is None or host_bytes(job, offloaded=offloaded) <= given[1]


def given_bytes(spec: JobSpec, resource: str) -> tuple[str, int] | None:
    """Return the field that bounds a worker's use, and its bytes."""
    for kind, amounts in (("limits", spec.resources.limits), ("requests", spec.resources.requests)):
        if resource in amounts:
            field = f"resources.{kind}.{resource}"
            return field, parse_bytes(amounts[resource], field)
    return None


def parse_bytes(quantity: int | str, name: str) -> int:
    # This imports `kubernetes`, which is slow, and absent where only `make gpu` runs.
    from mptj_operator.state.quantities import amount

    try:
        return int(amount(quantity))
    except (ArithmeticError, ValueError) as error:
        raise BadInputError(
            f"{name} is {quantity!r}, and should be a size such as 512Gi."
        ) from error
