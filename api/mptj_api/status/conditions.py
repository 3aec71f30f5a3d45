"""A job's conditions, with their types and reasons."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from mptj_api.wire import Record


class ConditionType(StrEnum):
    """The aspects of a job that have a condition."""

    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    FULL_SIZE = "FullSize"
    REACHABLE = "Reachable"
    STORAGE_AVAILABLE = "StorageAvailable"
    OPTIMISED = "Optimised"
    SNAPSHOTS = "Snapshots"
    EVEN_PACE = "EvenPace"
    UP_TO_DATE = "UpToDate"


class ConditionReason(StrEnum):
    """Why a condition holds or not. A finished job may give a round's `Reason`, or Kueue's."""

    # Of `Running`.
    STARTING = "Starting"
    TRAINING = "Training"
    STOPPING = "Stopping"
    ABORTING = "Aborting"
    SUSPENDED = "Suspended"
    DEACTIVATED = "Deactivated"
    BACK_OFF = "BackOff"
    UPGRADING = "Upgrading"
    IMAGE_OUTDATED = "ImageOutdated"
    INVALID_SPEC = "InvalidSpec"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    # Why pods are not up: of `Running`, `FullSize` or `Failed`.
    NO_SUCH_POOL = "NoSuchPool"
    PRECISION_UNSUPPORTED = "PrecisionUnsupported"
    DOES_NOT_FIT = "DoesNotFit"
    NO_NODES = "NoNodes"
    NO_ROOM = "NoRoom"
    NO_SCHEDULER = "NoScheduler"
    QUOTA_EXCEEDED = "QuotaExceeded"
    QUEUED = "Queued"
    QUEUED_ALONE = "QueuedAlone"
    WRONG_FLAVOR = "WrongFlavor"
    POD_REFUSED = "PodRefused"
    INVALID_POD = "InvalidPod"
    CLAIM_UNAVAILABLE = "ClaimUnavailable"
    IMAGE_UNAVAILABLE = "ImageUnavailable"
    CONTAINER_CONFIG = "ContainerConfig"
    # Of `Failed`.
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    OUTPUT_NOT_ON_VOLUME = "OutputNotOnVolume"
    STARTUP_TIMEOUT = "StartupTimeout"
    # Of `FullSize`.
    ALL_WORKERS_TRAIN = "AllWorkersTrain"
    GROWING = "Growing"
    PODS_OUTDATED = "PodsOutdated"
    REQUEST_REFUSED = "RequestRefused"
    SCALE_UP_REFUSED = "ScaleUpRefused"
    WORKER_FAILED = "WorkerFailed"
    # Of `EvenPace`.
    REPLACING = "Replacing"
    REPORT_ONLY = "ReportOnly"
    DOES_NOT_PAY = "DoesNotPay"
    NO_SUCCESSOR = "NoSuccessor"
    CAME_BACK = "CameBack"
    TOO_MANY_REPLACED = "TooManyReplaced"
    # Of the other conditions.
    ANSWERING = "Answering"
    UNREACHABLE = "Unreachable"
    STORAGE_UNAVAILABLE = "StorageUnavailable"
    OPTIMISATION_FAILED = "OptimisationFailed"
    SNAPSHOTS_IMPAIRED = "SnapshotsImpaired"
    WAITS_FOR_NEXT_ROUND = "WaitsForNextRound"


# A name that is not in the enum, as in another release's status, is read as plain text.
_KNOWN_OR_TEXT = Field(union_mode="left_to_right")
_TEXT = WithJsonSchema({"type": "string"})
AnyReason = Annotated[ConditionReason | str, _KNOWN_OR_TEXT, _TEXT]


class Condition(Record):
    """One aspect of the job's state, in Kubernetes' standard form."""

    type: Annotated[ConditionType | str, _KNOWN_OR_TEXT, _TEXT]
    """`Running`, `Succeeded`, `Failed`, `FullSize`, `Reachable`, `StorageAvailable`, `Optimised`,
    `Snapshots`, `EvenPace` or `UpToDate`."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: AnyReason
    """The cause, in one word."""
    message: str = ""
    """The cause in full, and what to do."""
    last_transition_time: datetime
    """When `status` last changed."""
    observed_generation: int | None = None
    """The generation of the spec that the condition was set for."""
