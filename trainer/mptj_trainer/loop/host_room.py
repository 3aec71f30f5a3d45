"""Whether a worker's host has room for snapshots, which give way to all else."""

from dataclasses import dataclass
from typing import Self

from mptj_api.sizing import host
from mptj_api.sizing.hardware import GIB
from mptj_api.sizing.memory import Choice, Deployment
from mptj_trainer.ranks import cgroups
from mptj_trainer.ranks.world import World

_LEAST_FREE_BYTES = GIB // 8
"""The memory that must stay free, for each rank."""


@dataclass(frozen=True)
class HostRoom:
    planned_bytes: int
    """What the worker needs besides snapshots. A round with snapshots has no staging."""
    ranks: int

    @classmethod
    def of(cls, deployment: Deployment, choice: Choice, world: World) -> Self:
        spec, ranks = deployment.spec.but(workers=deployment.workers), world.local_size
        if world.device.type == "cuda":
            staged = host.staged_bytes(spec, deployment.shape)
            offloaded = ranks * choice.offloaded_bytes
            return cls(host.memory_bytes(spec, deployment.shape) - staged + offloaded, ranks)
        return cls(ranks * (host.CPU_RANK_BYTES + choice.footprint.total), ranks)

    @property
    def spare_bytes(self) -> int:
        """What the plan leaves of the worker's memory limit."""
        return cgroups.host_memory_bytes() - self.planned_bytes

    def free_bytes(self) -> int:
        """Return the memory that is free now. Below 0, the worker may soon be killed."""
        return cgroups.free_memory_bytes() - self.ranks * _LEAST_FREE_BYTES

    def fits(self, each: int, held: int) -> bool:
        """Return whether every rank can take `each` bytes now, while snapshots hold `held`."""
        return self.ranks * each <= min(self.spare_bytes - held, self.free_bytes())

    def shortfall(self, need: int, *, held: int, kept: int) -> str:
        """Say why snapshots don't fit, if so.

        The buffers have `held` bytes now, of which `kept` stay until a new snapshot is committed.
        """
        need = max(need, need // 2 + kept)
        room = min(self.spare_bytes, self.free_bytes() + held)
        if need <= room:
            return ""
        return (
            f"they need {need / GIB:.1f} GiB of each worker's memory, and {max(room, 0) / GIB:.1f} "
            "GiB are to spare. Raise the memory limit or add workers; `mptj plan` shows the need"
        )
