"""The vote: the one small reduction on the hosts that each batch needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mptj_trainer.loop.cadence import Cadence
from mptj_trainer.loop.steps import Steps
from mptj_trainer.ranks.world import World
from mptj_trainer.step.buckets import Buckets, PassPlan
from mptj_trainer.step.feed import Share
from mptj_trainer.step.queue import StopAgreed


class Vote(NamedTuple):
    """One rank's numbers for a batch, or their sums over all ranks."""

    divisor: int
    tokens: int
    long_steps: int
    stop: int
    suspect_step: int
    """An unread step is withheld, so this step would be withheld too."""
    checkpoint_overdue: int
    first_unsaved_step: int
    checkpoint_every_steps: int
    plan: PassPlan = ()
    """The passes that suit every rank. It is no sum, and so comes last."""


@dataclass
class Votes:
    world: World
    steps: Steps
    cadence: Cadence
    buckets: Buckets
    _ahead: Callable[[], Vote] | None = None

    def on(self, share: Share) -> Vote:
        """Return the vote on a training step, which may have begun beside the step before."""
        return (self._ahead or self.begin(share))()

    def begin_ahead(self, share: Share | None) -> None:
        """Begin the next step's vote, so that no rank waits for it. None leaves it to that step."""
        self._ahead = self.begin(share) if share else None

    def begin(self, share: Share) -> Callable[[], Vote]:
        """Begin a vote. The returned call waits for it, and raises `StopAgreed` on a stop."""
        is_lead, cadence = self.world.is_lead, self.cadence
        # The ranks that split a row all have the same share.
        counts = self.steps.queue.sharded.mesh.context.index == 0
        own = Vote(
            divisor=share.divisor if counts else 0,
            tokens=share.tokens if counts else 0,
            long_steps=self.steps.are_long,
            stop=self.world.channel.stop_requested,
            suspect_step=self.steps.queue.holds_a_suspect_step,
            # The lead alone speaks of checkpoints, as an edit reaches workers at different times.
            checkpoint_overdue=is_lead and cadence.is_checkpoint_overdue(),
            first_unsaved_step=cadence.own_first_unsaved_step if is_lead else 0,
            checkpoint_every_steps=cadence.own_checkpoint_every_steps if is_lead else 0,
        )
        sums = own[:-1]
        wait = self.world.hosts.begin_numbers(sums, maxima=self.buckets.demand(share.lengths))

        def count() -> Vote:
            numbers = wait()
            vote = Vote._make([*numbers[: len(sums)], self.buckets.plan(numbers[len(sums) :])])
            cadence.first_unsaved_step = vote.first_unsaved_step
            cadence.checkpoint_every_steps = vote.checkpoint_every_steps
            if vote.stop:
                raise StopAgreed
            return vote

        return count
