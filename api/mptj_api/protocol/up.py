"""What an agent tells the operator: a report, over HTTP and as its termination message."""

from contextlib import suppress
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import AliasChoices, Field
from pydantic_core import from_json, to_json

from mptj_api.protocol import PROTOCOL_VERSION
from mptj_api.protocol.bounds import (
    Amount,
    OptimisationName,
    SafeText,
    Timestamp,
    WholeNumber,
    WorkerIndex,
)
from mptj_api.protocol.figures import Progress, Saved, Setup
from mptj_api.reasons import Reason
from mptj_api.wire import Record

MAX_REPORT_BYTES = 4096
"""The most that a termination message holds."""
MAX_UNREACHABLE = 32
MAX_EARLIER_WARNINGS = 9
MAX_SUSPECT_STEPS = 5

_FIRST_FIELDS = ("version", "round", "step", "checkpoint", "snapshot", "storedSnapshot", "ending")
"""What must survive a cut of the termination message."""
_Workers = Annotated[list[WorkerIndex], Field(max_length=MAX_UNREACHABLE)]
_Warnings = Annotated[list[SafeText], Field(max_length=MAX_EARLIER_WARNINGS)]


def log_name(job_uid: str, round_number: int, worker: int) -> str:
    """Return the path of a worker's log in the output folder. `worker` is its roster's `rank`."""
    return f"logs/{job_uid[:8]}-round-{round_number:04d}-worker-{worker}.log"


class Activity(StrEnum):
    """What a worker is busy with."""

    IDLE = "idle"
    STARTING = "starting"
    DOWNLOADING = "downloading"
    TOKENIZING = "tokenizing"
    LOADING = "loading"
    COMPILING = "compiling"
    TRAINING = "training"
    EVALUATING = "evaluating"
    SAVING = "saving"
    EXPORTING = "exporting"
    RUNNING = "running"
    """A script is running, and has not said what it does."""
    UNKNOWN = "unknown"
    """Any name that this release does not know."""

    @classmethod
    def _missing_(cls, value: object) -> "Activity | None":
        return cls.UNKNOWN if isinstance(value, str) else None


class SuspectStep(Record):
    """A step that was replayed and judged. The record holds none of the user's text."""

    step: WholeNumber
    verdict: Annotated[str, Field(max_length=32)]
    """The name of a field of `Verdicts`."""
    message: SafeText
    worker: WorkerIndex | None = None
    """The worker that computed a wrong result, if the round went on."""


class StorageWait(Record):
    """A call to storage that has failed or is unanswered, and that a rank is waiting for."""

    seconds: Amount
    message: SafeText = ""


class Position(Record):
    """How far a rank has come in the collectives, which all ranks run in the same order."""

    rank: WholeNumber
    started: WholeNumber = 0
    """Collectives started on the GPU or, if NCCL does not report that, enqueued there."""
    completed: WholeNumber = 0
    on_host: WholeNumber = 0
    """Collectives enqueued on gloo."""

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.started, self.completed, self.on_host


class Ending(Record):
    """How a round ended for one worker."""

    round: WholeNumber
    reason: Reason = Field(validation_alias=AliasChoices("laterReason", "reason"))
    """A status or report of protocol 1 may have the true reason in `laterReason`."""
    message: SafeText = ""
    time: Timestamp
    """When the trouble began."""
    echo: bool = False
    """This worker failed only because a peer did."""
    host_memory: bool = False
    """The memory that ran out is the host's."""
    own_disk: bool | None = None
    """The disk that is full is the worker's own, for temporary files."""
    old_driver: bool | None = None
    """The GPU fault is a driver that is too old for this image, and may do for others."""
    signal: Annotated[str, Field(max_length=16)] | None = None
    """The name of the signal that killed a rank, or `unknown` if torchrun itself was killed."""
    bad_peer_access: bool | None = None
    """The crash is CUDA error 226, which a broken GPU causes, and software can cause too."""
    failed_optimisation: OptimisationName | None = None
    """The optimisation that the error comes from."""
    warming_up: bool = False
    """The round's first step, or its first evaluation, had not finished."""
    possible_culprits: list[OptimisationName] = Field(
        default_factory=list, max_length=16, alias="suspects"
    )
    """The optimisations that may have failed, if the error names none or the run diverged."""
    position: Position | None = None
    """If work had stopped: the position of this worker's rank that is furthest behind."""
    unreachable: _Workers = Field(default_factory=list)
    """If work had stopped: the workers that this worker could not reach."""
    stalled_early_at_step: WholeNumber | None = None
    """The last finished step, if the round was ended before the spec's stall timeout."""
    logged: bool | None = None
    """The worker is writing its last lines to `log_name`."""


class Report(Record):
    """A worker's state, which its agent serves over HTTP and leaves as its termination message."""

    version: int = PROTOCOL_VERSION
    round: WholeNumber = 0
    """The last round that the worker took up. `setup`, `step` and `progress` are of that round."""
    activity: Activity = Field(
        default=Activity.IDLE, validation_alias=AliasChoices("laterActivity", "activity")
    )
    """A report of protocol 1 may have the true activity in `laterActivity`."""
    setup: Setup | None = None
    step: WholeNumber | None = None
    """The last finished step, logged or not."""
    startup_seconds: Amount | None = None
    """The time from the roster to the end of the round's first step."""
    progress: Progress | None = None
    checkpoint: Saved | None = None
    """The last checkpoint that the worker knows of, which may be of an earlier round."""
    snapshot: Saved | None = None
    """The round's last committed snapshot."""
    snapshot_trouble: SafeText | None = None
    """Why the round takes no snapshots, or does not mirror them."""
    stored_snapshot: Saved | None = None
    """The checkpoint that was made from a snapshot after the round."""
    silent: _Workers | None = None
    """While work has paused: the workers that don't answer this worker."""
    warning: SafeText | None = None
    """The round's latest warning, such as a damaged checkpoint that was skipped."""
    earlier_warnings: _Warnings | None = None
    """The round's first warnings, since several may come between two polls."""
    suspect_steps: Annotated[list[SuspectStep], Field(max_length=MAX_SUSPECT_STEPS)] | None = None
    """The round's latest suspect steps, oldest first. They are the same on every worker."""
    storage: StorageWait | None = None
    """The longest wait for storage among this worker's ranks, while any waits."""
    work_time: Timestamp | None = None
    """When work of any kind was last done, to the second."""
    ending: Ending | None = None
    """Set once `round` is over on this worker, and all its ranks are gone."""

    def as_termination_message(self) -> str:
        """Return the report as JSON, without the fields that would not fit in the message.

        The kubelet cuts the message at 12 KiB divided by the pod's containers, and the agent can't
        count those. So the fields that recovery needs come first, and the ending's text after them.
        """

        def without(*figures: str, of_setup: tuple[str, ...] = ()) -> str:
            long = dict.fromkeys(("earlier_warnings", "suspect_steps", "snapshot_trouble"), True)
            exclude: dict[str, Any] = {**long, "progress": {"layers", "compute_tokens", *figures}}
            exclude["ending"] = {"signal"}  # Only the agent reads it.
            exclude["setup"] = {*of_setup}
            fields = self.model_dump(mode="json", exclude_none=True, exclude=exclude)
            if ending := fields.get("ending"):
                ending["message"] = ending.pop("message")
            first = {name: fields[name] for name in _FIRST_FIELDS if name in fields}
            return to_json(first | fields).decode()

        if len((text := without()).encode()) <= MAX_REPORT_BYTES:
            return text
        of_evaluation = ("eval_step", "eval_losses", "best_step")
        return without(
            *of_evaluation, "epoch", "verdicts", "grad_underflow_ratio", of_setup=("optimisations",)
        )

    @classmethod
    def from_termination_message(cls, text: str) -> Self | None:
        """Read a report, even if it was cut in or after its ending's text. Else return None."""
        with suppress(ValueError):
            return cls.model_validate_json(text)
        with suppress(ValueError):
            match from_json(text, allow_partial="trailing-strings"):
                case dict({"ending": dict(ending)}) as fields:
                    # The last field may be incomplete, and a number that is cut looks whole.
                    if list(fields)[-1] != "ending":
                        fields.popitem()
                    elif list(ending)[-1:] != ["message"]:
                        return None
                    return cls.model_validate(fields)
        return None
