"""The run's state as steps advance it, and when the host waits for the steps' results."""

import math
import time
from dataclasses import dataclass, field

from mptj_api.protocol.up import Activity
from mptj_api.spec import JobSpec
from mptj_trainer.loop.journal import Journal
from mptj_trainer.numerics.scaling import Numerics
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.ranks.faults import DivergedError
from mptj_trainer.ranks.world import World
from mptj_trainer.step.feed import Share
from mptj_trainer.step.first_passes import FirstPasses
from mptj_trainer.step.queue import StepQueue, StopAgreed
from mptj_trainer.step.stepper import StepOrder

_MAX_UNREAD_STEPS = 50
"""However seldom steps are logged, divergence is noticed within so many."""
_LONG_STEP_SHARE_OF_GRACE = 0.05
"""Voting a step ahead delays a stop by one step. Steps above this share of the grace period vote at
their own start, so that the checkpoint has the time."""
_SHUTDOWN_GRACE_SECONDS = 15
"""A node that shuts down cuts the grace period, and tells no pod. GKE's spot nodes give this."""


@dataclass
class Steps:
    spec: JobSpec
    world: World
    state: RunState
    """The state after the last step whose result has been read."""
    queue: StepQueue
    first_passes: FirstPasses
    journal: Journal
    _step_seconds: float = field(default=math.inf, init=False)
    _fault: Exception | None = field(default=None, init=False)

    @property
    def are_long(self) -> bool:
        """Whether a step takes so much of the grace period that a stop can't wait for another."""
        grace = min(self.spec.recovery.grace_period_seconds, _SHUTDOWN_GRACE_SECONDS)
        return self._step_seconds > _LONG_STEP_SHARE_OF_GRACE * grace

    def adopt_state(self) -> None:
        """Give the state this round's precision, loss scale, world size and layout."""
        earlier = self.state.numerics if self.state.step else None  # Step 0 has tried no scale.
        numerics = Numerics.start(self.queue.sharded.mode, self.spec.precision.loss_scale, earlier)
        layout = self.queue.sharded.mesh.layout.widths
        self.state = self.state.but(numerics=numerics, world_size=self.world.size, layout=layout)

    def begin(self) -> None:
        self.world.channel.begin(self.first_passes.activity or Activity.TRAINING)
        self.queue.begin(self.state)

    def take(self, order: StepOrder, share: Share) -> None:
        """Give a step to the device, and wait for its result only if the host needs that now."""
        began = time.monotonic()
        self.queue.take(order, share.cut_to(order.plan), self.state)
        self.journal.finish_logging()
        self.world.channel.send(worked=True, step=order.step)
        adapts = self.state.numerics.adapts(self.spec.precision.loss_scale)
        if order.logged or adapts or len(self.queue) >= _MAX_UNREAD_STEPS:
            if math.isinf(self._step_seconds):
                self._step_seconds = time.monotonic() - began
            self.read()
        self._step_seconds = time.monotonic() - began

    def finish_first_passes(self, *, logged: bool) -> None:
        """Wait for all ranks if the step had a first pass, whose time is no measure of speed."""
        if not self.first_passes.under_way:
            return
        self.read()
        if not logged:
            self.queue.speed.read()
        self.first_passes.finish(then=Activity.TRAINING)
        self.queue.speed.resume()

    def read(self) -> None:
        """Read all unread results into `state`. Only here does the loop wait for the device."""
        self.journal.finish_logging()
        self.state, error = self.queue.read(self.state, long_steps=self.are_long)
        if isinstance(error, DivergedError):
            raise error
        if error:
            self._fault = None if isinstance(error, StopAgreed) else error
            raise StopAgreed

    def finish(self, *, patiently: bool) -> None:
        """Raise the fault that stopped the round, if any. Else wait for the step reports."""
        if self._fault:
            self.world.meet()
            raise self._fault
        if self.queue.replayer:
            self.queue.replayer.reports.wait(patiently=patiently)
