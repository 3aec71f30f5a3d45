"""The loss on the evaluation data: over all of it, and on the data of each name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import torch
import torch.distributed as dist

from mptj_api.protocol.figures import MAX_NAMED_LOSSES, Progress
from mptj_api.protocol.up import Activity
from mptj_trainer.loop.vote import Votes
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.output.sinks.history_files import Joined
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.step.feed import Feed
from mptj_trainer.step.first_passes import FirstPasses
from mptj_trainer.step.stepper import Stepper


@dataclass(frozen=True)
class Evaluation:
    """A step's evaluation losses. A loss that is not finite is None."""

    step: int
    loss: float | None
    by_name: Mapping[str, float | None]

    def added_to(self, progress: Progress) -> Progress:
        first = islice(self.by_name.items(), MAX_NAMED_LOSSES)
        named = {name: loss for name, loss in first if loss is not None}
        return progress.but(eval_step=self.step, eval_loss=self.loss, eval_losses=named or None)


@dataclass(frozen=True)
class Evaluator:
    sharded: ShardedModel
    stepper: Stepper
    feeds: Mapping[str, Feed]
    votes: Votes
    first_passes: FirstPasses

    def evaluate(self, step: int) -> Evaluation:
        """Evaluate the model as it is. Each batch has a vote, so a stop need not wait for all."""
        world = self.sharded.mesh.world
        world.channel.begin(Activity.EVALUATING)
        totals = torch.zeros(len(self.feeds), dtype=torch.float64, device=world.device)
        counts = dict.fromkeys(self.feeds, 0)
        with self.sharded.evaluating():
            for total, (name, feed) in zip(totals, self.feeds.items(), strict=True):
                for share in feed.all_rows(self.votes.buckets):
                    vote = self.votes.begin(share)()
                    counts[name] += vote.divisor
                    total.add_(self.stepper.loss_sum(share.cut_to(vote.plan)))
                    self.first_passes.finish(then=Activity.EVALUATING)
                    world.channel.tick()
            dist.all_reduce(totals)
            sums = dict(zip(self.feeds, totals.tolist(), strict=True))
        world.channel.begin(Activity.TRAINING)
        named = {name: _mean(sums[name], count) for name, count in counts.items() if name and count}
        return Evaluation(step, _mean(sum(sums.values()), sum(counts.values())), named)


def with_last_evaluation(resumed: RunState, history: Joined) -> RunState:
    """Return a state with the history's last evaluation, which may have come after its save."""
    if resumed.progress is None or not (losses := history.eval_losses):
        return resumed
    last = Evaluation(step := max(losses), losses[step], history.last_named_losses)
    return resumed.but(progress=last.added_to(resumed.progress))


def _mean(total: float, count: int) -> float | None:
    return total / max(count, 1) if math.isfinite(total) else None
