"""The reasons for which a round ends. `recovery.py` decides what each leads to."""

from enum import StrEnum


class Reason(StrEnum):
    """Why a round ended. Only the operator can tell those from `SCALED` to `NODE_LOST`."""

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
    """What a later release's reason is read as."""


STAND_INS = {
    Reason.UNKNOWN: Reason.CRASHED,
    Reason.STORAGE_UNAVAILABLE: Reason.STORAGE_FULL,
    Reason.UNREACHABLE: Reason.STALLED,
    Reason.WRONG_RESULT: Reason.GPU_FAULT,
    Reason.STRAGGLER: Reason.STOPPED,
}
"""For each reason that the first release lacks, the one that it is sent in its place."""
OLD_DRIVER = "The node's NVIDIA driver is too old for the image's CUDA."
"""How the message of such a `GpuFault` begins."""
