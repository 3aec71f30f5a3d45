"""Comparing several attempts at one step. Pure: every rank comes to the same answer."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

_TOLERANCE = torch.tensor([0.01, 0.1])
"""Of a loss and of a gradient's norm, and again of the mean row's: a GPU's kernels add up in no
fixed order."""
_ABSURD = 1e15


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

    Of only two ranks that each stick to their answer, both fit. One is then named only if its
    answers are absurd for both shares, as the step may be suspect for the data of one.
    """
    suspects: set[int] | None = None
    absurd_for: dict[int, set[int]] = defaultdict(set)
    for pair in combinations(attempts, 2):
        apart = _apart(pair[0].rows, pair[1].rows)
        for share in apart.flatten(1).any(1).nonzero().flatten().tolist():
            ranks = {each.rank_of(share) for each in pair}
            suspects = ranks if suspects is None else suspects & ranks
            for each in pair:
                if (each.rows[share][apart[share]] > _ABSURD).any():
                    absurd_for[each.rank_of(share)].add(share)
    if suspects and len(suspects) > 1:
        suspects = {rank for rank in suspects if len(absurd_for[rank]) > 1}
    return suspects.pop() if suspects and len(suspects) == 1 else None
