"""Comparing several attempts at one step. Pure: every rank comes to the same answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

_TOLERANCE = torch.tensor([0.01, 0.1])
"""Of a loss, and of a gradient's norm: a GPU's kernels add up in no fixed order."""


def _apart(one: Tensor, other: Tensor) -> Tensor:
    """For tables of losses and norms. Two that are not finite agree."""
    lower = one.minimum(other).reshape(-1, 2)
    typical = lower.masked_fill(lower.isinf(), math.nan).nanmean(0).nan_to_num()
    return (one - other).abs() > _TOLERANCE * (lower.view_as(one) + typical)


@dataclass(frozen=True)
class Attempt:
    """What is not finite is infinite here."""

    totals: Tensor
    """The step's loss and gradient norm."""
    rows: Tensor
    """Shares by rows by the row's summed loss and its gradient's norm."""
    shift: int
    """Each rank took the share of the one so many after it."""

    def rank_of(self, share: int) -> int:
        return (share - self.shift) % len(self.rows)

    def agrees_with(self, other: "Attempt") -> bool:
        return not (_apart(self.totals, other.totals).any() or _apart(self.rows, other.rows).any())


def culprit(attempts: Sequence[Attempt]) -> int | None:
    """The rank without whose work all rows would agree with themselves.

    Two ranks that each stick to their answer both fit. The step was suspect for being too high, so
    the one with the far higher answer is taken.
    """
    suspects: set[int] | None = None
    highest, its_rank = 0.0, None
    for one, other in combinations(attempts, 2):
        ratios = (one.rows / other.rows).masked_fill(~_apart(one.rows, other.rows), 1).flatten(1)
        for share in (ratios != 1).any(1).nonzero().flatten().tolist():
            ranks = one.rank_of(share), other.rank_of(share)
            suspects = {*ranks} if suspects is None else suspects & {*ranks}
            for rank, ratio in zip(ranks, (ratios[share], 1 / ratios[share]), strict=True):
                if float(ratio.max()) > highest:
                    highest, its_rank = float(ratio.max()), rank
    if not suspects:
        return None
    return its_rank if len(suspects) > 1 else suspects.pop()
