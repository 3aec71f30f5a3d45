"""What the operator and an agent tell each other: assignment and roster down, report up.

A worker's image is pinned for the run while the operator is upgraded under it, so both sides must
read the other's older and newer records. docs/extending.md has the rules for adding to them.
A report comes from a pod that runs a user's code, so every field of it is bounded.
"""

from bisect import bisect_right
from collections.abc import Iterable
from copy import deepcopy
from enum import StrEnum
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic.alias_generators import to_camel

from mptj_api import uris
from mptj_api.layers import LayerFigures
from mptj_api.reasons import STAND_INS, Reason
from mptj_api.sizing.hardware import Gpu
from mptj_api.spec import AnyJobSpec, Checkpointing, JobSpec, Mode
from mptj_api.spec.base import FieldAt
from mptj_api.spec.job import DEFAULT_STORAGE_TIMEOUT_SECONDS, spec_class
from mptj_api.wire import OpenRecord, Record

PROTOCOL_VERSION = 1
MAX_REPORT_BYTES = 4096
"""The most that a termination message holds."""
MAX_MESSAGE_BYTES = 1200
MAX_UNREACHABLE = 32
MAX_EARLIER_WARNINGS = 9
MAX_NAMED_LOSSES = 32
MAX_SUSPECT_STEPS = 5
MAX_WARDS = 2
_FIRST_PORT = 29500
_PORTS = 100
_PARTS_FOR_WORKERS = {*JobSpec.immutable, "recovery"}
_Spec = TypeVar("_Spec", bound=AnyJobSpec)


def tidy_message(text: str) -> str:
    """Text that is safe to show in status, Events and logs: short, printable, no credentials."""
    text = uris.redact(text[: 8 * MAX_MESSAGE_BYTES])
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    sizes = list(accumulate(len(c.encode()) + (c in '"\\') for c in text))  # As JSON has them.
    if not sizes or sizes[-1] <= MAX_MESSAGE_BYTES:
        return text
    return text[: bisect_right(sizes, MAX_MESSAGE_BYTES - 3)] + "..."


SafeText = Annotated[str, AfterValidator(tidy_message)]
WholeNumber = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0, le=1e15)]
Timestamp = Annotated[float, Field(ge=0, le=1e11)]
"""Seconds since the epoch."""


class Assignment(Record):
    """What a worker is told once, when its pod is created."""

    version: int = PROTOCOL_VERSION
    name: str
    namespace: str
    uid: str
    """Tells this job from an earlier one that used the same output folder."""
    device: Literal["cpu", "cuda"]
    gpu: Gpu | None = None
    """The pool's catalogue entry, which may be the platform's own."""
    spec: dict[str, Any]
    """A worker refuses a field here that it does not know."""
    optional_fields: list[FieldAt] = Field(default_factory=list)
    """More of the spec, which a worker takes only where it knows the field."""
    fails_if_terminated: bool = False
    """Exit with 143 after a SIGTERM, unless the run is finished: only a failed pod is replaced."""
    checks_early: bool = False
    """Begin the preflight while waiting for a roster, and exit with the ending if it fails."""

    @staticmethod
    def spec_for_workers(spec: AnyJobSpec) -> dict[str, Any]:
        """The parts that the trainer reads, less defaults, which an older image may not know."""
        recovery = spec.recovery.but(
            storage_timeout_seconds=None, snapshots=None, preflight=None, stragglers=None
        )
        spec = spec.but(recovery=recovery)
        return spec.model_dump(mode="json", include=_PARTS_FOR_WORKERS, exclude_defaults=True)

    @staticmethod
    def fields_for_workers(fields: Iterable[FieldAt]) -> list[FieldAt]:
        parts = {to_camel(part) for part in _PARTS_FOR_WORKERS}
        return [each for each in fields if each.path[0] in parts]

    def job_spec(self) -> JobSpec:
        spec = self.any_spec()
        assert isinstance(spec, JobSpec), "the job runs a script"
        return spec

    def any_spec(self) -> AnyJobSpec:
        (kind := spec_class(self.spec)).model_validate(self.spec)
        fields = deepcopy(self.spec)
        for each in self.optional_fields:
            each.put_into(fields)
        return kind.without_unknown_fields(fields)[0]


class Optimisation(StrEnum):
    """What a round can do without, at a cost in speed or memory alone.

    Records hold these as plain text, so that a name that one side does not know harms nothing.
    """

    COMPILE = "compile"
    CUDNN_ATTENTION = "cudnnAttention"
    FLEX_ATTENTION = "flexAttention"
    FP8_ALL_GATHER = "fp8AllGather"
    EXPANDABLE_SEGMENTS = "expandableSegments"
    WARM_FORK = "warmFork"


OptimisationName = Annotated[str, Field(max_length=32)]


class Remedies(Record):
    """Departures from the spec that earlier faults called for. None changes the global batch."""

    micro_batch_size: int | None = None
    """A cap on the micro-batch, after running out of memory."""
    full_checkpointing: bool = False
    """Recompute whole blocks, after running out of memory with one row."""
    precision: Mode | None = None
    """The fallback mode, after diverging."""
    unstaged_saves: bool = False
    """Take no snapshots, and write checkpoints with no copy in host memory, after running out."""
    without: list[str] = Field(default_factory=list)
    """Optimisations that failed, and are left out."""


class Saved(Record):
    """The last committed checkpoint, or snapshot, that a worker knows of."""

    step: WholeNumber
    time: Timestamp


class LiveSettings(Record):
    """The fields of the spec that a worker takes from its roster, at once."""

    checkpoint_every_steps: int | None = None
    checkpoint_every_seconds: int | None = None
    keep_checkpoints: int
    stall_timeout_seconds: int
    startup_timeout_seconds: int

    @classmethod
    def of(cls, spec: AnyJobSpec) -> Self:
        return cls.model_validate(dict(spec.output) | dict(spec.recovery))

    def applied_to(self, spec: _Spec) -> _Spec:
        output, recovery = (
            {name: value for name, value in self if name in type(part).model_fields}
            for part in (spec.output, spec.recovery)
        )
        return spec.but(output=spec.output.but(**output), recovery=spec.recovery.but(**recovery))


def log_name(job_uid: str, round_number: int, worker: int) -> str:
    """In the output folder. `worker` is its place in the round."""
    return f"logs/{job_uid[:8]}-round-{round_number:04d}-worker-{worker}.log"


class Roster(Record):
    """A worker's place in a round. Within a round, flags only ever go from false to true."""

    version: int = PROTOCOL_VERSION
    round: int
    size: int
    """Workers in the round."""
    rank: int
    """This worker's index; 0 is the lead."""
    lead_address: str
    lead_port: int
    peers: list[str] = Field(default_factory=list)
    """Every worker's address, by rank."""
    remedies: Remedies = Field(default_factory=Remedies)
    last_checkpoint: Saved | None = None
    """What status knew as the round began. Step 0 if the job has trained, and saved nothing."""
    storage_timeout_seconds: int | None = None
    """The spec's. It comes this way so that it can be raised during an outage."""
    settings: LiveSettings | None = None
    """In place of the assignment's."""
    snapshots: bool = True
    """The spec's."""
    snapshot_port: int | None = None
    """Where workers serve their snapshots to each other."""
    wards: list[int] = Field(default_factory=list)
    """The workers whose snapshots this one mirrors, by rank."""
    holders: list[str] = Field(default_factory=list)
    """The addresses of workers that have left, and may still serve a snapshot."""
    last_snapshot: Saved | None = None
    """What status knew as the round began."""
    patient_until_step: int | None = None
    """After it, the stall timeout follows the measured pauses. Without it, it never does."""
    preflight: bool = True
    """The spec's."""
    replaces_stragglers: bool = False
    """A worker that the preflight finds slow would be replaced, so it may end the round."""
    kept_seconds: float | None = None
    """For a script, whose checkpoints don't hold it: status's, as the round began."""
    stop: bool = False
    """Agree on a step, checkpoint it, and end the round."""
    hand_over: bool = False
    """With `stop`: another round follows, so a snapshot will do in place of the checkpoint."""
    abort: bool = False
    """End the round now. With `stop`, `abort` or `exit`, a round that has not begun never does."""
    exit: bool = False
    """Abort, then exit, whatever the round's number: the GPUs are freed and the log stays."""

    @property
    def storage_patience_seconds(self) -> int:
        return self.storage_timeout_seconds or DEFAULT_STORAGE_TIMEOUT_SECONDS

    @property
    def own_address(self) -> str:
        return self.peers[self.rank] if len(self.peers) == self.size else self.lead_address


def lead_port(round_number: int) -> int:
    """A port of its own for each round, so that a late rank of an old round can't join."""
    return _FIRST_PORT + round_number % _PORTS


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
    """A script that does not say what it does."""
    UNKNOWN = "unknown"
    """What a later release's activity is read as."""


class Setup(Record):
    """How the trainer chose to run a round. Known just before its first step."""

    precision: Mode
    micro_batch_size: int = Field(ge=1, le=2**31)
    activation_checkpointing: Checkpointing
    resumed_from_step: WholeNumber
    total_steps: WholeNumber
    recomputed_blocks: WholeNumber | None = None
    """How many blocks `activation_checkpointing` applies to."""
    optimisations: list[OptimisationName] = Field(default_factory=list, max_length=16)
    """Those in use."""
    all_reduce_bytes_per_second: Amount | None = None
    """The bus bandwidth between workers, as measured when the round began."""
    from_snapshot: bool = False
    """The round resumed from the workers' memory."""


class Skips(Record):
    """Steps that were skipped since the run began, by reason."""

    overflow: WholeNumber = 0
    """The scaled gradients left FP16's range."""
    nonfinite_loss: WholeNumber = 0
    nonfinite_grad: WholeNumber = 0
    """Gradients were not finite, though the loss was and no scale was in use."""
    spike: WholeNumber = 0
    """With `training.spikes: skip`, or because its replays disagreed."""


class Verdicts(Record):
    """Suspect steps since the run began, by what was behind them."""

    hardware: WholeNumber = 0
    """A replay differed by more than rounding."""
    precision: WholeNumber = 0
    """It repeated, and was not finite."""
    data: WholeNumber = 0
    """It repeated, and some rows stand out."""
    unexplained: WholeNumber = 0


class SuspectStep(Record):
    """A step that was replayed and judged. It holds none of the user's text."""

    step: WholeNumber
    verdict: Annotated[str, Field(max_length=32)]
    """A field of `Verdicts`."""
    message: SafeText
    worker: Annotated[int, Field(ge=0, lt=10_000)] | None = None
    """The place in the round of the worker that computed a wrong result, if the round went on."""


NamedLosses = Annotated[
    dict[Annotated[str, Field(pattern=r"^[-A-Za-z0-9_.]{1,32}$")], float],
    Field(max_length=MAX_NAMED_LOSSES),
]


class Progress(Record):
    """The last logged step, the same on every worker unless noted. None is also `not finite`."""

    step: WholeNumber
    total_steps: WholeNumber
    loss: float | None = None
    eval_loss: float | None = None
    """The latest, which may be of an earlier step."""
    eval_step: WholeNumber | None = None
    """The step that it is of. Older trainers don't say."""
    eval_losses: NamedLosses | None = None
    """The finite ones of that step, by name. Only the history has room for all."""
    best_step: WholeNumber | None = None
    """With `output.keepBest`: that of the lowest evaluation loss, whose checkpoint is kept."""
    epoch: float | None = None
    grad_norm: float | None = None
    learning_rate: float = 0
    loss_scale: float = 1
    grad_underflow_ratio: float | None = None
    skips: Skips = Field(default_factory=Skips)
    verdicts: Verdicts | None = None
    layers: LayerFigures | None = None
    tokens: WholeNumber = 0
    """Tokens in all steps so far."""
    tokens_per_second: Amount = 0
    step_seconds: Amount = 0
    mfu: Amount | None = None
    kept_seconds: Amount = 0
    """Time that this job spent on the steps up to this one: the numerator of goodput."""
    compute_seconds: Amount | None = None
    """This worker's own time in the forward passes of a step, without waiting for its peers."""
    compute_tokens: WholeNumber | None = None
    """The tokens that `compute_seconds` grew with: those in the rank's passes of that step."""
    gpu_memory_peak_bytes: WholeNumber | None = None
    """The highest on this worker."""
    of_script: bool | None = None
    """Then a figure that is None or 0 may never have been reported."""


class StorageWait(Record):
    """A call that storage has failed or left unanswered, and that is being waited for."""

    seconds: Amount
    message: SafeText = ""


class Position(Record):
    """How far a rank has come in the collectives that all ranks run in the same order."""

    rank: WholeNumber
    started: WholeNumber = 0
    """On its GPU. Where NCCL does not tell, those that are enqueued."""
    completed: WholeNumber = 0
    on_host: WholeNumber = 0
    """Enqueued on gloo."""

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.started, self.completed, self.on_host


Places = Annotated[list[Annotated[int, Field(ge=0, lt=10_000)]], Field(max_length=MAX_UNREACHABLE)]
"""Some of a round's workers, by rank."""


class Ending(OpenRecord):
    """How a round ended for one worker."""

    open_field = "reason"
    stand_ins: ClassVar = STAND_INS

    round: WholeNumber
    reason: Reason
    message: SafeText = ""
    time: Timestamp
    """When the trouble began."""
    echo: bool = False
    """This worker only failed because a peer did."""
    host_memory: bool = False
    """The memory that ran out is the host's."""
    own_disk: bool | None = None
    """The disk that is full is the worker's own, for temporary files."""
    bad_peer_access: bool | None = None
    """The crash is CUDA error 226, which a broken GPU gives, and software can give too."""
    failed_optimisation: OptimisationName | None = None
    """The one that the error comes from."""
    warming_up: bool = False
    """The round's first step, or its first evaluation, had not finished."""
    suspects: list[OptimisationName] = Field(default_factory=list, max_length=16)
    """If the error names none, or the run diverged: the optimisations that may have failed."""
    position: Position | None = None
    """If work had stopped: that of this worker's hindmost rank."""
    unreachable: Places = Field(default_factory=list)
    """If work had stopped: the workers that this one could not reach, by their place."""
    stalled_early_at_step: WholeNumber | None = None
    """The last finished step, if the round was ended before the spec's stall timeout."""
    logged: bool | None = None
    """The worker is writing its last lines to `log_name`."""


def _none_if_unknown(value: Any, read: ValidatorFunctionWrapHandler) -> Any:
    """A later trainer's `setup` may name an unknown precision. The rest of its report counts."""
    try:
        return read(value)
    except ValidationError as error:
        if any(each["type"] != "literal_error" for each in error.errors()):
            raise
        return None


class Report(OpenRecord):
    """What an agent serves over HTTP, and leaves as its termination message."""

    open_field = "activity"
    stand_ins: ClassVar = {Activity.UNKNOWN: Activity.STARTING, Activity.RUNNING: Activity.TRAINING}

    version: int = PROTOCOL_VERSION
    round: WholeNumber = 0
    """The last round that the worker took up. `setup`, `step` and `progress` are of that round."""
    takes_settings: bool | None = None
    """It follows `Roster.settings`, as older agents don't. Only served over HTTP."""
    activity: Activity = Activity.IDLE
    setup: Annotated[Setup | None, WrapValidator(_none_if_unknown)] = None
    step: WholeNumber | None = None
    """The last finished step, logged or not."""
    startup_seconds: Amount | None = None
    """From the roster to the end of the round's first step."""
    progress: Progress | None = None
    checkpoint: Saved | None = None
    snapshot: Saved | None = None
    """The round's last committed one."""
    snapshot_trouble: SafeText | None = None
    """Why the round has no snapshots, or no mirror of them. Only served over HTTP."""
    stored_snapshot: Saved | None = None
    """The checkpoint that was made of a snapshot after the round."""
    silent: Places | None = None
    """The workers that don't answer this one, now that work has paused."""
    warning: SafeText | None = None
    """The round's latest warning, such as a damaged checkpoint that was skipped."""
    earlier_warnings: Annotated[list[SafeText], Field(max_length=MAX_EARLIER_WARNINGS)] | None = (
        None
    )
    """The round's first ones, as several may come between two polls. Only served over HTTP."""
    suspect_steps: Annotated[list[SuspectStep], Field(max_length=MAX_SUSPECT_STEPS)] | None = None
    """The round's latest, oldest first, the same on every worker. Only served over HTTP."""
    storage: StorageWait | None = None
    """The longest wait of this worker's ranks, while there is one."""
    work_time: Timestamp | None = None
    """When work was last done, of any kind, to the second."""
    ending: Ending | None = None
    """Set once `round` is over here, and all its ranks are gone."""

    def as_termination_message(self) -> str:
        """Less what would not fit."""
        last = self.but(
            earlier_warnings=None, suspect_steps=None, snapshot_trouble=None, takes_settings=None
        )
        if last.progress:
            less = last.progress.but(layers=None, compute_tokens=None)
            last = last.but(progress=less)
        if last.progress and len(last.to_json().encode()) > MAX_REPORT_BYTES:
            less = last.progress.but(eval_step=None, eval_losses=None, best_step=None, epoch=None)
            last = last.but(progress=less.but(verdicts=None, grad_underflow_ratio=None))
        return last.to_json()
