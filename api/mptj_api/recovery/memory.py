"""The remedies for running out of memory, in order, and the advice for when none is left."""

from typing import NamedTuple

from mptj_api.protocol.down import Remedies
from mptj_api.protocol.figures import Setup
from mptj_api.spec import AnyJobSpec, JobSpec

_CLEARLY_LESS = 0.95
_SHRINK_PLAN = 0.8
_PARTS_OF_THE_WAY = 8


class Measure(NamedTuple):
    """The next round's remedies, and a sentence that says what is new in them."""

    remedies: Remedies
    response: str


def next_for_device(spec: JobSpec, remedies: Remedies, setup: Setup | None) -> Measure | None:
    """Return the next measure after a device ran out of memory, if any is left."""
    caps = (
        setup and setup.micro_batch_size,
        remedies.micro_batch_size,
        spec.training.micro_batch_size,
        spec.training.batch_size,
    )
    less = _somewhat_less(setup) or remedies.planned_bytes
    if half := min(cap for cap in caps if cap) // 2:
        response = f"Halving the micro-batch to {half}; the global batch stays the same."
        return Measure(remedies.but(micro_batch_size=half, planned_bytes=less), response)
    lean = remedies.but(micro_batch_size=1, full_checkpointing=True, planned_bytes=less)
    if not (remedies.full_checkpointing or _recomputed_every_block(spec, setup)):
        return Measure(lean, "Turning on full activation checkpointing.")
    if leaner := _leaner_plan(remedies, setup):
        response = "Planning for less memory: a wider layout, tiled MLPs or offloaded inputs."
        return Measure(lean.but(planned_bytes=leaner), response)
    return None


def next_for_host(remedies: Remedies) -> Measure | None:
    """Return the next measure after a worker's host ran out of memory, if any is left."""
    if remedies.unstaged_saves:
        return None
    response = "Taking no snapshots, and saving checkpoints with no copy in host memory."
    return Measure(remedies.but(unstaged_saves=True), response)


def without_device_remedies(remedies: Remedies) -> Remedies:
    return remedies.but(micro_batch_size=None, full_checkpointing=False, planned_bytes=None)


def advice_for_device(spec: JobSpec, *, on_gpus: bool) -> str:
    """Name the changes that lower the job's need. Only a plan can tell which are enough."""
    sharding = spec.sharding
    cures = {
        "use GPUs with more memory" if on_gpus else "give the workers more memory": True,
        "add workers": sharding.strategy in ("full", "gradOp"),
        "set sharding.strategy to full": sharding.strategy != "full",
        "leave out sharding.contextParallel": sharding.context_parallel is not None,
        "leave out sharding.expertParallel": sharding.expert_parallel is not None,
        "set sharding.cpuOffload": on_gpus and not sharding.cpu_offload,
    }
    return (
        "One row at a time does not fit, even with every block recomputed. To make room, "
        f"{', '.join(cure for cure, applies in cures.items() if applies)}, or shorten "
        "data.sequenceLength. `mptj plan` shows how much each change saves."
    )


def advice_for_host(spec: AnyJobSpec) -> str:
    offload = ", or turn off sharding.cpuOffload" * spec.sharding.cpu_offload
    return (
        "The host's memory is too small. Raise the pod's memory limit, or add "
        f"workers{offload}; `mptj plan` shows what is needed."
    )


def _recomputed_every_block(spec: JobSpec, setup: Setup | None) -> bool:
    if setup and (setup.tiled_mlps or setup.offloaded_blocks):
        return True
    # Where `auto` chose `full`, that may be for some of the blocks only.
    chosen = setup if setup and setup.recomputed_blocks is None else spec.sharding
    return chosen.activation_checkpointing == "full"


def _somewhat_less(setup: Setup | None) -> int | None:
    """Return a cap on the next plan. Without one, a narrower layout could spend what is saved."""
    if not (setup and setup.planned_bytes and setup.least_bytes):
        return None
    return setup.planned_bytes - (setup.planned_bytes - setup.least_bytes) // _PARTS_OF_THE_WAY


def _leaner_plan(remedies: Remedies, setup: Setup | None) -> int | None:
    """Return the bytes to plan the next round for, if some plan needs clearly less."""
    if not (setup and setup.planned_bytes and setup.least_bytes):
        return None
    planned = min(setup.planned_bytes, remedies.planned_bytes or setup.planned_bytes)
    if setup.least_bytes >= _CLEARLY_LESS * planned:
        return None
    return max(setup.least_bytes, round(_SHRINK_PLAN * planned))
