"""A job's status: what users read, and all that the operator remembers."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, WithJsonSchema

from mptj_api.protocol.figures import LayerFigures, Progress, Saved, Setup, Skips, Verdicts
from mptj_api.protocol.up import Ending
from mptj_api.reasons import Reason
from mptj_api.recovery.ledger import Ledger
from mptj_api.spec import AnyJobSpec, Mode
from mptj_api.usage import Usage
from mptj_api.wire import Record

STATUS_VERSION = 1
_LONGEST_ETA_SECONDS = 2**31 - 1
_MOST_BF16_LAYERS = 128
_OPAQUE = WithJsonSchema({"type": "object", "additionalProperties": True})
"""For a worker's records: they were checked when read, and have bounds that a CRD can't state."""
_Counts = TypeVar("_Counts", Skips, Verdicts)


class Phase(StrEnum):
    """Where a job stands."""

    PENDING = "Pending"
    RUNNING = "Running"
    RECOVERING = "Recovering"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    @property
    def finished(self) -> bool:
        return self in (Phase.SUCCEEDED, Phase.FAILED)


class Condition(Record):
    """One aspect of the job's state, in Kubernetes' standard form."""

    type: str
    """`Running`, `Succeeded`, `Failed`, `FullSize`, `Reachable`, `StorageAvailable`, `Optimised`,
    `Snapshots`, `EvenPace` or `UpToDate`."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """Why, in a word."""
    message: str = ""
    """Why, and what to do."""
    last_transition_time: datetime
    """When `status` last changed."""
    observed_generation: int | None = None
    """The generation that it was set for."""


def _shortened(loss: float | None) -> float | None:
    """To the digits that an FP32 loss has: `kubectl get` prints all that it is given."""
    return None if loss is None else float(f"{loss:.7g}")


class JobProgress(Record):
    """The last logged step."""

    step: int = 0
    """Its number, from 1. The evaluation of `training.evalAtStart` is step 0."""
    total_steps: int = 0
    """Steps in the whole run."""
    loss: float | None = None
    """Its training loss. Absent if not finite."""
    eval_loss: float | None = None
    """The latest evaluation loss. Absent if not finite."""
    eval_step: int | None = None
    """The step at which it was measured."""
    eval_losses: dict[str, float] | None = None
    """That step's loss on the evaluation data of each name, for the first 32 names."""
    best_step: int | None = None
    """With `output.keepBest`: the step with the lowest evaluation loss."""
    learning_rate: float | None = None
    """As used in the last logged step."""
    grad_norm: float | None = None
    """Before clipping. Absent if not finite."""
    epoch: float | None = None
    """Passes over the training data so far."""
    tokens_per_second: float | None = None
    """Over all ranks."""
    loss_scale: float | None = None
    """1 where none is needed."""
    eta_seconds: int | None = None
    """Time left at the present speed."""
    of_script: bool | None = None
    """True if a script reported it, and so a figure that is absent may never have been given."""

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
    """Counters. They never go down, not even when steps are redone."""

    tokens: int = 0
    """Tokens trained on."""
    skips: Annotated[Skips, _OPAQUE] = Field(default_factory=Skips)
    """Skipped steps, by reason."""
    verdicts: Annotated[Verdicts, _OPAQUE] = Field(default_factory=Verdicts)
    """Suspect steps, by what was behind them."""
    rounds: dict[str, int] = Field(default_factory=dict)
    """Ended rounds, by reason."""
    steps_redone: int = 0
    """Steps that a later round had to take again."""
    retries: int = 0
    """Times that the job was run again after it had failed."""

    def with_progress(self, progress: Progress) -> Self:
        return self.but(
            tokens=max(self.tokens, progress.tokens),
            skips=_larger(self.skips, progress.skips),
            verdicts=_larger(self.verdicts, progress.verdicts or self.verdicts),
        )

    def with_round(self, reason: str) -> Self:
        return self.but(rounds=self.rounds | {reason: self.rounds.get(reason, 0) + 1})


class LastCheckpoint(Record):
    """The newest checkpoint in the output folder."""

    step: int
    """The last step in it."""
    time: datetime
    """When it was committed."""

    @classmethod
    def of(cls, saved: Saved) -> Self:
        return cls(step=saved.step, time=datetime.fromtimestamp(int(saved.time), UTC))

    @property
    def saved(self) -> Saved:
        return Saved(step=self.step, time=self.time.timestamp())


class LastSnapshot(LastCheckpoint):
    """The newest snapshot in the workers' memory."""


class EndedRound(Record):
    """A round that is over."""

    round: int
    """Its number."""
    workers: int
    """Its size."""
    pool: str
    """Where it ran."""
    start_time: datetime
    """When it began."""
    end_time: datetime
    """When it was judged."""
    reason: str
    """Why it ended."""
    message: str = ""
    """The first real error."""
    worker: str | None = None
    """The pod that was first to fail or leave."""
    node: str | None = None
    """That pod's node."""
    last_step: int | None = None
    """How far it came, if it was ready to train."""
    steps_lost: int = 0
    """Steps that are done again. An estimate, until a later round has resumed."""
    response: str = ""
    """What was done about it."""
    log: str | None = None
    """Where that pod writes its traceback and last lines."""


class Member(Record):
    """A worker of the current round."""

    name: str
    """The pod's name."""
    uid: str
    """The pod's UID."""
    node: str
    """Where it runs."""
    address: str | None = None
    """The pod's address."""
    boot_id: str | None = None
    """The node's, which changes if it reboots."""


class Cause(Record):
    """The best explanation so far of why a round is ending."""

    ending: Annotated[Ending, _OPAQUE]
    """The reason and the message."""
    worker: str = ""
    """The pod that it comes from."""
    node: str = ""
    """That pod's node."""


class Straggler(Record):
    """The worker that has been much slower than its peers at each of the latest looks."""

    worker: str
    """The pod's name."""
    node: str
    """Where it runs."""
    since: datetime
    """The first of those looks."""
    looks: int = 1
    """How many there have been."""
    step: int
    """The latest logged step in the last of them."""
    slowdown: float | None = None
    """Its compute time over its peers'. Absent until it has been slow for long enough to count."""
    successor: int | None = None
    """The serial of the pod that is to take its place."""
    successor_since: datetime | None = None
    """When that was asked for."""


class CurrentRound(Record):
    """A round that has begun and has not been judged."""

    members: list[Member]
    """By rank."""
    lead_address: str
    """Where the ranks meet."""
    start_time: datetime
    """When the round began."""
    asked_workers: int
    """`spec.workers` when the round began."""
    snapshots: bool = True
    """`spec.recovery.snapshots` when the round began."""
    preflight: bool = True
    """`spec.recovery.preflight` when the round began."""
    replaces_stragglers: bool = False
    """The workers are told that one whom the preflight finds slow would be replaced."""
    known_checkpoint: Annotated[Saved, _OPAQUE] | None = None
    """The last checkpoint when the round began, which it must find in the output folder."""
    known_snapshot: Annotated[Saved, _OPAQUE] | None = None
    """The last snapshot when the round began."""
    holders: list[str] = Field(default_factory=list)
    """The addresses of earlier workers that may still have some of it."""
    setup: Annotated[Setup, _OPAQUE] | None = None
    """The precision, micro-batch and recomputation that the trainer chose."""
    startup_seconds: float | None = None
    """From the roster to the end of the first step."""
    step: int | None = None
    """The last finished step, logged or not."""
    kept_seconds: float | None = None
    """With a script: the time on steps that were kept, when the round began."""
    step_seconds: float | None = None
    """With a script: the time of a step, as last reported."""
    checkpoint_step: int | None = None
    """The latest checkpoint that this round has reported."""
    warnings: list[str] = Field(default_factory=list)
    """Those of the trainer's that have been posted as Events."""
    outages: int = 0
    """How often it has had to wait for storage."""
    suspect_steps_told: int = 0
    """How many suspect steps have been posted as Events."""
    last_suspect_step: int | None = None
    """The latest that was posted, or held against a node."""
    wrong_workers: list[Cause] = Field(default_factory=list)
    """Those whose node has computed a second step wrongly."""
    wrong_nodes_kept: list[str] = Field(default_factory=list)
    """Such nodes that the job does not leave, as posted in Events."""
    layer_moves_told: int = 0
    """How many moves of layers from FP8 to BF16 have been posted as Events."""
    straggler: Straggler | None = None
    joining_since: datetime | None = None
    """When the operator first tried to give `placement.outsider` its group's label."""
    cause: Cause | None = None
    ending_since: datetime | None = None
    """When a cause was first seen."""
    stop: bool = False
    """The workers are asked to checkpoint and end the round."""
    hand_over: bool = False
    """A snapshot will do in place of that checkpoint."""
    abort_time: datetime | None = None
    """When the workers were told to end it at once."""


class Placement(Record):
    """The pods that the job wants, all in one pool."""

    pool: str
    """The pool's name."""
    group: str
    """The value of the pods' `mptj.dev/group` label, and the gang scheduler's name for them."""
    gang_scheduler: str | None = None
    """The one that the pods were made for."""
    shape: str
    """A digest of the settings that the pods were made from."""
    serials: list[int] = Field(default_factory=list)
    """The numbers that end the pods' names. A number that leaves this list never returns."""
    short_since: datetime | None = None
    """Since when too few pods have had a node."""
    foreign_labels: dict[str, list[str]] = Field(default_factory=dict)
    """Labels of other pools' nodes. The pods rule them out, so that Kueue picks a right flavor."""
    deactivated: str | None = None
    """The gang scheduler's words, while it has stopped the group."""
    asking: str | None = None
    """The group by which the job asks the gang scheduler for the further workers of a scale-up."""
    spec_digest: str | None = None
    """Of the job's own part of `shape`, and its pools. It tells an edit from a chart's change."""
    outsider: int | None = None
    """The serial of a straggler's successor, until Kueue counts it in the group."""


class Group(Record):
    """A gang scheduler's object for some pods, such as a Workload."""

    gang_scheduler: str
    """Whose it is."""
    name: str
    """Its name, in the job's namespace."""
    pod_uid: str | None = None
    """If it is that of one pod, which queued alone. `name` is then the pod's."""


class Size(Record):
    """The job's size when a round last had room for it."""

    workers: int
    """`spec.workers` then."""
    least: int
    """The fewest that it could start on then."""
    group: str | None = None
    """The group that a gang scheduler had admitted then."""
    granted: int | None = None
    """A larger `spec.workers` that the gang scheduler has shown room for."""
    refused: int | None = None
    """A larger `spec.workers` that the gang scheduler did not admit."""


class Search(Record):
    """The search for room since the last round began."""

    tried: list[str] = Field(default_factory=list)
    """Pools that had no room on this pass."""
    passes: int = 0
    """Passes over all pools that found none."""
    wrong_labels: dict[str, dict[str, list[str]]] = Field(default_factory=dict)
    """By pool: those of Kueue's flavors that admitted the job, and have no node there."""


class Clocks(Record):
    """Origins of the deadline and of goodput. Both move forward by the time spent suspended."""

    active_since: datetime | None = None
    """The deadline counts from here."""
    training_since: datetime | None = None
    """Goodput counts from here."""
    suspended_since: datetime | None = None
    """Set while the job is suspended."""
    kept_seconds: float = 0
    """Time spent on steps that were kept."""


class JobStatus(Record):
    """What the job is doing, and why."""

    version: int = STATUS_VERSION
    """The format of this status."""
    phase: Phase = Phase.PENDING
    conditions: list[Condition] = Field(default_factory=list)
    """What holds now, and why."""
    observed_generation: int | None = None
    """The generation of the spec that this status answers."""
    workers: int = 0
    """Workers in the current round."""
    selector: str | None = None
    """The label selector of the job's pods."""
    pool: str | None = None
    """The pool in use, or being tried."""
    precision: Mode | None = None
    """The mode in force."""
    bf16_layers: list[str] | None = None
    """With `precision.fp8.adaptive`: the layers that were moved from FP8 to BF16, oldest first. At
    most the last 128, and of many that moved at once only some."""
    round: int = 0
    """The number of the latest round, from 1."""
    activity: str | None = None
    """What the lead is busy with, such as `training`, `saving`, `compiling` or `exporting`."""
    progress: JobProgress | None = None
    last_checkpoint: LastCheckpoint | None = None
    last_snapshot: LastSnapshot | None = None
    rounds: list[EndedRound] = Field(default_factory=list)
    """The last few rounds that ended, oldest first."""
    recovery: Ledger = Field(default_factory=Ledger)
    totals: Totals = Field(default_factory=Totals)
    usage: Usage = Field(default_factory=Usage)
    last_retry: str | None = None
    """The last value of the annotation `mptj.dev/retry` that the operator has seen."""
    start_time: datetime | None = None
    """When the operator first saw the job."""
    completion_time: datetime | None = None
    """When it succeeded or failed."""
    image: str | None = None
    """The trainer image of the latest round."""
    pinned_images: dict[str, str] = Field(default_factory=dict)
    """The chart's images as this run first used them, by pool; `*` is the chart's default."""
    protocol: int = 1
    """The protocol number of the operator that pinned the images and began the latest round."""
    outdated_image: str | None = None
    """An image whose agent has a lower protocol number than the operator. No round runs on it."""
    current: CurrentRound | None = None
    placement: Placement | None = None
    given_up: list[Group] | None = None
    """Groups that the job no longer wants, and that the operator is trying to delete."""
    search: Search = Field(default_factory=Search)
    size: Size | None = None
    queue: str | None = None
    """The queue that Kueue chose for a job that names none."""
    next_serial: int = 0
    """The number of the next pod."""
    counted_serial: int = 0
    """Pods below this number share in a failure to start that was already counted."""
    not_before: datetime | None = None
    """No pod is made and no round begins until then."""
    clocks: Clocks = Field(default_factory=Clocks)

    def with_progress(self, progress: Progress) -> Self:
        return self.but(
            progress=JobProgress.of(progress),
            totals=self.totals.with_progress(progress),
            clocks=self.clocks.but(kept_seconds=progress.kept_seconds),
            bf16_layers=self._moved(progress.layers) if progress.layers else self.bf16_layers,
        )

    def _moved(self, layers: LayerFigures) -> list[str] | None:
        """A report names only the latest, and its count falls when the run goes back."""
        earlier = [name for name in self.bf16_layers or () if name not in layers.bf16_layers]
        count = min(layers.bf16_layer_count, _MOST_BF16_LAYERS)
        return [*earlier, *layers.bf16_layers][-count:] if count else None

    def with_checkpoint(self, saved: Saved) -> Self:
        return self.but(last_checkpoint=LastCheckpoint.of(saved))

    def with_snapshot(self, saved: Saved) -> Self:
        return self.but(last_snapshot=LastSnapshot.of(saved))

    def with_resumption(self, setup: Setup, reached: int) -> Self:
        """Once a round has loaded. `reached` is the last step of the one that trained before it."""
        redone = self.totals.steps_redone + max(reached - setup.resumed_from_step, 0)
        snapshot = self.last_snapshot
        is_lost = snapshot and snapshot.step > setup.resumed_from_step
        return self.but(
            totals=self.totals.but(steps_redone=redone), last_snapshot=None if is_lost else snapshot
        )

    @property
    def successor(self) -> int | None:
        """The serial of the pod beyond `spec.workers` that is to take a straggler's place."""
        straggler = self.current.straggler if self.current else None
        return straggler.successor if straggler else None

    @property
    def outsider(self) -> int | None:
        return self.placement.outsider if self.placement else None

    @property
    def ruled_out_nodes(self) -> list[str]:
        """For a pod that is made now. A successor on a slow node would be of no use."""
        ledger, straggler = self.recovery, self.current.straggler if self.current else None
        is_successor = straggler and straggler.successor is not None
        slow = [straggler.node, *ledger.slow_nodes] if straggler and is_successor else []
        return list(dict.fromkeys([*ledger.banned_nodes, *slow]))

    def with_steps_lost(
        self, spec: AnyJobSpec, reason: Reason, *, step: int | None, step_seconds: float | None
    ) -> tuple[Self, int]:
        """Return the status after a round that ended at `step`, and how many steps it lost.

        The trainer's checkpoints hold its kept time, and its next setup shows the redone steps. A
        script reports neither, so both are counted here, from its last `mptj.saved` if it has one.
        """
        if reason is Reason.COMPLETED or (spec.script and not self.last_checkpoint):
            return self, 0
        lost = max((step or 0) - self.kept_step, 0)
        if not spec.script:
            return self, lost
        kept = max(self.clocks.kept_seconds - lost * (step_seconds or 0), 0)
        totals = self.totals.but(steps_redone=self.totals.steps_redone + lost)
        return self.but(totals=totals, clocks=self.clocks.but(kept_seconds=kept)), lost

    @property
    def kept_step(self) -> int:
        """The step that the next round should resume after."""
        return max(each.step if each else 0 for each in (self.last_checkpoint, self.last_snapshot))

    def known_checkpoint(self) -> Saved | None:
        """For the next round's roster."""
        if last := self.last_checkpoint:
            return last.saved
        has_trained = self.progress or any(
            each.steps_lost or each.last_step for each in self.rounds
        )
        return Saved(step=0, time=0) if has_trained else None

    def goodput(self, now: datetime, kept_seconds: float | None = None) -> float | None:
        """Time on steps that were kept, over time since the first round, less time suspended."""
        clocks = self.clocks
        if clocks.training_since is None:
            return None
        end = clocks.suspended_since or self.completion_time or now
        elapsed = (end - clocks.training_since).total_seconds()
        kept = clocks.kept_seconds if kept_seconds is None else kept_seconds
        return min(kept / elapsed, 1) if elapsed > 0 else None
