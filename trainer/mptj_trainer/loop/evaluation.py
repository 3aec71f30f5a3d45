"""The loss on the evaluation data: over all of it, and on the data of each name."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice

import torch
import torch.distributed as dist

from mptj_api.protocol.figures import MAX_NAMED_LOSSES, Progress
from mptj_api.protocol.up import Activity
from mptj_trainer.ranks.world import World
from mptj_trainer.step.buckets import PassPlan
from mptj_trainer.step.feed import Feed, Share
from mptj_trainer.step.first_passes import FirstPasses
from mptj_trainer.step.stepper import Stepper


@dataclass(frozen=True)
class Evaluation:
    """None is a loss that is not finite."""

    step: int
    loss: float | None
    by_name: Mapping[str, float | None]

    def added_to(self, progress: Progress) -> Progress:
        first = islice(self.by_name.items(), MAX_NAMED_LOSSES)
        named = {name: loss for name, loss in first if loss is not None}
        return progress.but(eval_step=self.step, eval_loss=self.loss, eval_losses=named or None)


def evaluate(
    step: int,
    feeds: Mapping[str, Feed],
    stepper: Stepper,
    world: World,
    agree_on: Callable[[Share], tuple[int, PassPlan]],
    first_passes: FirstPasses,
) -> Evaluation:
    """Call it within `ShardedModel.evaluating`. `agree_on` gives all ranks' targets and plan."""
    totals = torch.zeros(len(feeds), dtype=torch.float64, device=world.device)
    counts = dict.fromkeys(feeds, 0)
    for total, (name, feed) in zip(totals, feeds.items(), strict=True):
        for share in feed.all_rows():
            targets, plan = agree_on(share)
            counts[name] += targets
            total.add_(stepper.loss_sum(share.cut_to(plan)))
            first_passes.finish(then=Activity.EVALUATING)
            world.channel.tick()
    dist.all_reduce(totals)
    sums = dict(zip(feeds, totals.tolist(), strict=True))
    by_name = {name: _mean(sums[name], count) for name, count in counts.items() if name and count}
    return Evaluation(step, _mean(sum(sums.values()), sum(counts.values())), by_name)


def _mean(total: float, count: int) -> float | None:
    return total / max(count, 1) if math.isfinite(total) else None
