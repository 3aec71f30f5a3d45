"""A job's whole status: the public fields, and beside them the operator's memory."""

from datetime import datetime
from typing import Self

from pydantic import Field

from mptj_api.protocol.figures import LayerFigures, Progress, Saved, Setup
from mptj_api.reasons import Reason
from mptj_api.recovery.ledger import Ledger
from mptj_api.spec import AnyJobSpec
from mptj_api.status.memory import Clocks, CurrentRound, Group, Placement, Search, Size
from mptj_api.status.public import JobProgress, LastCheckpoint, LastSnapshot, PublicStatus
from mptj_api.usage import Usage

_MOST_BF16_LAYERS = 128


class JobStatus(PublicStatus):
    """What the job is doing, and why. Fields that the manual does not list are internal."""

    recovery: Ledger = Field(default_factory=Ledger)
    usage: Usage = Field(default_factory=Usage)
    pinned_images: dict[str, str] = Field(default_factory=dict)
    """The chart's images as this run first used them, by pool; `*` is the chart's default."""
    protocol: int = 1
    """The protocol number of the operator that pinned the images and began the latest round."""
    outdated_image: str | None = None
    """An image whose agent has a lower protocol number than the operator. No round runs on it."""
    current: CurrentRound | None = None
    placement: Placement | None = None
    given_up: list[Group] | None = None
    """Gang scheduler objects that the operator is still trying to delete, each with its
    `gangScheduler` and `name`."""
    search: Search = Field(default_factory=Search)
    size: Size | None = None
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
        """Return the layers in BF16. A report names only the latest, and its count can fall."""
        earlier = [name for name in self.bf16_layers or () if name not in layers.bf16_layers]
        count = min(layers.bf16_layer_count, _MOST_BF16_LAYERS)
        return [*earlier, *layers.bf16_layers][-count:] if count else None

    def with_checkpoint(self, saved: Saved) -> Self:
        return self.but(last_checkpoint=LastCheckpoint.of(saved))

    def with_snapshot(self, saved: Saved) -> Self:
        return self.but(last_snapshot=LastSnapshot.of(saved))

    def with_resumption(self, setup: Setup, reached: int) -> Self:
        """Record that a round has loaded. `reached` is the last step of the round before."""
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
    def ruled_out_nodes(self) -> list[str]:
        """The nodes that a new pod may not use: banned ones and, for a successor, slow ones."""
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
        """Return the checkpoint that the next round must find, for its roster."""
        if last := self.last_checkpoint:
            return last.saved
        has_trained = self.progress or any(
            each.steps_lost or each.last_step for each in self.rounds
        )
        return Saved(step=0, time=0) if has_trained else None

    def goodput(self, now: datetime, kept_seconds: float | None = None) -> float | None:
        """Return the time on kept steps over the time since the first round, less suspensions."""
        clocks = self.clocks
        if clocks.training_since is None:
            return None
        end = clocks.suspended_since or self.completion_time or now
        elapsed = (end - clocks.training_since).total_seconds()
        kept = clocks.kept_seconds if kept_seconds is None else kept_seconds
        return min(kept / elapsed, 1) if elapsed > 0 else None
