"""At which steps a round logs, evaluates and saves a checkpoint."""

import time

from mptj_api.protocol.down import Settings
from mptj_api.spec import JobSpec, OutputSpec
from mptj_api.spec.job import DEFAULT_CHECKPOINT_SECONDS
from mptj_trainer.output.checkpoints.checkpointer import Checkpointer
from mptj_trainer.ranks.world import World


class Cadence:
    def __init__(
        self,
        spec: JobSpec,
        world: World,
        checkpointer: Checkpointer,
        total_steps: int,
        *,
        has_eval_data: bool,
    ) -> None:
        self.total_steps = total_steps
        self.first_unsaved_step = 0
        """The step after the last committed checkpoint, by the last vote."""
        self.checkpoint_every_steps = 0
        """The interval by the last vote, or 0 if checkpoints go by time."""
        self.save_is_owed = False
        """A save was put off, as the save before it waits for storage."""
        self._spec, self._world, self._checkpointer = spec, world, checkpointer
        self._has_eval_data = has_eval_data
        self._saved_at = self._saved_before_at = 0.0

    def is_logged(self, step: int) -> bool:
        return self._falls_on(step, self._spec.training.log_every_steps) or self.is_evaluated(step)

    def is_evaluated(self, step: int) -> bool:
        return self._has_eval_data and self._falls_on(step, self._spec.training.eval_every_steps)

    def is_checkpointed(self, step: int) -> bool:
        return self._falls_on(step, self.checkpoint_every_steps)

    def next_save(self, step: int) -> int:
        """Return the first step from this one on that is known to be saved, or may be the best."""
        best_every = self._spec.training.eval_every_steps if self._spec.output.keep_best else None
        intervals = filter(None, (self.checkpoint_every_steps, best_every))
        return min([self.total_steps, *(step + -step % every for every in intervals)])

    @property
    def own_first_unsaved_step(self) -> int:
        saved = self._checkpointer.last
        return saved.step + 1 if saved else 0

    @property
    def own_checkpoint_every_steps(self) -> int:
        return self._settings.checkpoint_every_steps or 0

    def is_checkpoint_overdue(self) -> bool:
        """Return whether this rank finds a checkpoint due by time, or an owed save possible."""
        if self.save_is_owed:
            return not self._checkpointer.busy
        by_time = not self.own_checkpoint_every_steps
        return by_time and time.monotonic() - self._saved_at >= self._interval_seconds

    def checkpoints_missed(self, step: int) -> int:
        """Return how many checkpoints fell due since the last, by the lead. All ranks call this."""
        if every := self.own_checkpoint_every_steps:
            missed = step // every - self._checkpointer.last_step // every
        else:
            missed = int(self._checkpointer.unsaved_seconds // self._interval_seconds)
        return self._world.add_up([missed * self._world.is_lead])[0]

    @property
    def committed_at(self) -> float:
        """When the last checkpoint that is no longer under way was begun."""
        return self._saved_before_at if self._checkpointer.busy else self._saved_at

    def start_clock(self) -> None:
        """Count earlier rounds' unsaved time too, or frequent faults would prevent every save."""
        unsaved_seconds = self._checkpointer.unsaved_seconds
        self._saved_at = self._saved_before_at = time.monotonic() - unsaved_seconds

    def restart_clock(self) -> None:
        self._saved_before_at, self._saved_at = self.committed_at, time.monotonic()

    @property
    def _settings(self) -> Settings | OutputSpec:
        return self._world.channel.settings or self._spec.output

    @property
    def _interval_seconds(self) -> int:
        return self._settings.checkpoint_every_seconds or DEFAULT_CHECKPOINT_SECONDS

    def _falls_on(self, step: int, interval: int | None) -> bool:
        return step == self.total_steps or bool(interval and step % interval == 0)
