"""The part of a job's status that users read."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Self, TypeVar

from pydantic import Field

from mptj_api.protocol.figures import Progress, Saved, Skips, Verdicts, Widths
from mptj_api.spec import Mode
from mptj_api.status.conditions import Condition
from mptj_api.wire import OPAQUE, Record

STATUS_VERSION = 1
_LONGEST_ETA_SECONDS = 2**31 - 1
_Counts = TypeVar("_Counts", Skips, Verdicts)


class Phase(StrEnum):
    """The job's overall state."""

    PENDING = "Pending"
    RUNNING = "Running"
    RECOVERING = "Recovering"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    @property
    def finished(self) -> bool:
        return self in (Phase.SUCCEEDED, Phase.FAILED)


def _shortened(loss: float | None) -> float | None:
    """Round a figure to the digits of FP32, since `kubectl get` prints every digit."""
    return None if loss is None else float(f"{loss:.7g}")


class JobProgress(Record):
    """The last logged step."""

    step: int = 0
    """The step's number, from 1. `training.evalAtStart` reports step 0."""
    total_steps: int = 0
    """Steps in the whole run."""
    loss: float | None = None
    """The training loss. Absent if not finite."""
    eval_loss: float | None = None
    """The latest evaluation loss. Absent if not finite."""
    eval_step: int | None = None
    """The step at which `evalLoss` was measured."""
    eval_losses: dict[str, float] | None = None
    """The evaluation loss by source name, for the first 32 names."""
    best_step: int | None = None
    """With `output.keepBest`: the step with the lowest evaluation loss."""
    learning_rate: float | None = None
    """The learning rate."""
    grad_norm: float | None = None
    """The gradient norm before clipping. Absent if not finite."""
    epoch: float | None = None
    """Passes over the training data so far."""
    tokens_per_second: float | None = None
    """The throughput of all ranks together."""
    loss_scale: float | None = None
    """The loss scale, or 1 if there is no scaling."""
    eta_seconds: int | None = None
    """Time left at the present speed."""
    of_script: bool | None = None
    """True if a script reported the step. Any figure may then be absent."""

    @classmethod
    def of(cls, progress: Progress) -> Self:
        left = max(progress.total_steps - progress.step, 0) * progress.step_seconds
        stepped, ours = progress.step > 0, not progress.of_script
        speed = stepped and (ours or progress.tokens_per_second > 0)
        ends = stepped and (ours or progress.total_steps * progress.step_seconds > 0)
        return cls(
            step=progress.step,
            total_steps=progress.total_steps,
            loss=_shortened(progress.loss),
            eval_loss=_shortened(progress.eval_loss),
            eval_step=progress.eval_step,
            eval_losses=progress.eval_losses,
            best_step=progress.best_step,
            learning_rate=_shortened(progress.learning_rate) if stepped and ours else None,
            grad_norm=_shortened(progress.grad_norm),
            epoch=_shortened(progress.epoch),
            tokens_per_second=round(progress.tokens_per_second) if speed else None,
            loss_scale=progress.loss_scale,
            eta_seconds=round(min(left, _LONGEST_ETA_SECONDS)) if ends else None,
            of_script=progress.of_script,
        )


def _larger(counts: _Counts, others: _Counts) -> _Counts:
    return type(counts)(**{name: max(count, getattr(others, name)) for name, count in counts})


class Totals(Record):
    """Counters for the whole job. They never go down, even when steps are redone."""

    tokens: int = 0
    """Tokens trained on."""
    skips: Annotated[Skips, OPAQUE] = Field(default_factory=Skips)
    """Skipped steps, by reason."""
    verdicts: Annotated[Verdicts, OPAQUE] = Field(default_factory=Verdicts)
    """Suspect steps, by cause."""
    rounds: dict[str, int] = Field(default_factory=dict)
    """Ended rounds, by reason."""
    steps_redone: int = 0
    """Steps that a later round had to redo."""
    retries: int = 0
    """How often the failed job was retried."""

    def with_progress(self, progress: Progress) -> Self:
        return self.but(
            tokens=max(self.tokens, progress.tokens),
            skips=_larger(self.skips, progress.skips),
            verdicts=_larger(self.verdicts, progress.verdicts or self.verdicts),
        )

    def with_round(self, reason: str) -> Self:
        return self.but(rounds=self.rounds | {reason: self.rounds.get(reason, 0) + 1})


class LastCheckpoint(Record):
    """The `step` and `time` of the newest checkpoint."""

    step: int
    """The last step that was saved."""
    time: datetime
    """When the save was committed."""

    @classmethod
    def of(cls, saved: Saved) -> Self:
        return cls(step=saved.step, time=datetime.fromtimestamp(int(saved.time), UTC))

    @property
    def saved(self) -> Saved:
        return Saved(step=self.step, time=self.time.timestamp())


class LastSnapshot(LastCheckpoint):
    """The `step` and `time` of the newest snapshot."""


class EndedRound(Record):
    """A round that is over."""

    round: int
    """The round's number."""
    workers: int
    """Workers in the round."""
    pool: str
    """The round's pool."""
    layout: Widths | None = None
    """The round's layout. Absent if the round never became ready to train."""
    start_time: datetime
    """When the round began."""
    end_time: datetime
    """When the round ended."""
    reason: str
    """Why the round ended."""
    message: str = ""
    """The error that caused the end."""
    worker: str | None = None
    """The pod that was first to fail or leave."""
    node: str | None = None
    """The node of `worker`."""
    last_step: int | None = None
    """The last step reached. Absent if the round never became ready to train."""
    steps_lost: int = 0
    """Steps that must be redone. An estimate until a later round has resumed."""
    response: str = ""
    """What the operator did next."""
    log: str | None = None
    """The file with the traceback and last output of `worker`."""


class PublicStatus(Record):
    """What the job is doing, and why."""

    version: int = STATUS_VERSION
    """The version of the status format."""
    phase: Phase = Phase.PENDING
    conditions: list[Condition] = Field(default_factory=list)
    """Standard Kubernetes conditions."""
    observed_generation: int | None = None
    """The generation of the spec that this status reflects."""
    workers: int = 0
    """Workers in the current round."""
    selector: str | None = None
    """The label selector of the job's pods."""
    pool: str | None = None
    """The pool in use, or being tried."""
    queue: str | None = None
    """The queue that Kueue chose, if the job names none."""
    precision: Mode | None = None
    """The precision mode in use."""
    layout: Widths | None = None
    """How the ranks of the latest round divide the work. `data` times `context` is the number of
    ranks. Absent until that round is ready to train, and for a script."""
    bf16_layers: list[str] | None = None
    """Up to 128 layers that `precision.fp8.adaptive` moved to BF16, oldest first. Some may be
    missing if many moved at once."""
    round: int = 0
    """The number of the latest round, from 1."""
    activity: str | None = None
    """What the lead worker is doing, such as `training`, `saving` or `compiling`. Updated as
    often as `progress`, so it can lag."""
    progress: JobProgress | None = None
    last_checkpoint: LastCheckpoint | None = None
    last_snapshot: LastSnapshot | None = None
    rounds: list[EndedRound] = Field(default_factory=list)
    """The last few rounds that ended, oldest first."""
    totals: Totals = Field(default_factory=Totals)
    last_retry: str | None = None
    """The last value that the operator saw in the annotation `mptj.dev/retry`."""
    start_time: datetime | None = None
    """When the operator first saw the job."""
    completion_time: datetime | None = None
    """When the job succeeded or failed."""
    image: str | None = None
    """The trainer image of the latest round."""
