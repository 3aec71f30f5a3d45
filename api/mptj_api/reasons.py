"""The reasons for which a round ends. `recovery/policy.py` decides what each leads to."""

from enum import StrEnum


class Reason(StrEnum):
    """Why a round ended. Only the operator gives the reasons from `SCALED` to `NODE_LOST`."""

    COMPLETED = "Completed"
    BAD_INPUT = "BadInput"
    STORAGE_FULL = "StorageFull"
    STORAGE_UNAVAILABLE = "StorageUnavailable"
    SCALED = "Scaled"
    SUSPENDED = "Suspended"
    EVICTED = "Evicted"
    EVICTED_FOR_USAGE = "EvictedForUsage"
    PREEMPTED = "Preempted"
    POD_DELETED = "PodDeleted"
    NODE_LOST = "NodeLost"
    STOPPED = "Stopped"
    GPU_FAULT = "GpuFault"
    WRONG_RESULT = "WrongResult"
    STRAGGLER = "Straggler"
    UNREACHABLE = "Unreachable"
    OUT_OF_MEMORY = "OutOfMemory"
    DIVERGED = "Diverged"
    CRASHED = "Crashed"
    STALLED = "Stalled"
    ABORTED = "Aborted"
    UNKNOWN = "Unknown"
    """Any name that this release does not know."""

    @classmethod
    def _missing_(cls, value: object) -> "Reason | None":
        return cls.UNKNOWN if isinstance(value, str) else None
