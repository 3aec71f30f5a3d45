"""Comparing several attempts at one step. Pure: every rank comes to the same answer."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from torch import Tensor

from mptj_trainer.step.suspects.rounding import GROSS, Rounding
from mptj_trainer.step.suspects.stages import Stages

_ABSURD = 1e15


@dataclass(frozen=True)
class Attempt:
    """One computation of a step. A figure that is not finite is infinite here."""

    totals: Tensor
    """The step's loss and gradient norm."""
    rows: Tensor
    """Shares by rows by the row's summed loss and its gradient's norm."""
    shift: int
    """Each rank took the work of the rank so many places after it."""
    stages: Stages | None = None
    """Only in a layout whose ranks exchange values, and so spoil each other's rows."""

    @property
    def ranks(self) -> int:
        return len(self.stages.sketches if self.stages else self.rows)

    def rank_of(self, role: int) -> int:
        return self.stages.ranks[role] if self.stages else (role - self.shift) % self.ranks

    def distance(self, other: "Attempt", rounding: Rounding) -> float:
        """Return the largest difference in any figure, in tolerances."""
        if self.stages and other.stages and not self.stages.overflows_like(other.stages):
            return math.inf  # The rows may be equally lost, to the overflow of another stretch.
        rows = rounding.of_rows(self.rows, other.rows)
        return float(max(rows.max(), rounding.of_totals(self.totals, other.totals).max()))


@dataclass(frozen=True)
class ComparedAttempts:
    """What the attempts at a step show."""

    confirmed: bool
    """The last attempt agrees with the attempt before, which other ranks made."""
    repeats: bool
    """All attempts on the step's own ranks agree."""
    is_stray: bool
    """The last attempt is grossly unlike every other, those of the same ranks included."""
    culprit: int | None = None
    """The rank that computed wrongly."""
    is_broken: bool = False
    """The culprit keeps making gross errors, so the last attempt can't be used."""

    @property
    def healed(self) -> bool:
        """An earlier attempt on the step's own ranks was wrong, and the last is right."""
        return self.confirmed and not self.repeats


@dataclass(frozen=True)
class _Outlier:
    """The one rank that is behind all differences of some size."""

    rank: int
    follows_rank: bool
    """The rank differs on several shares, or from itself. Otherwise the cause may be one
    ill-conditioned row, which amplifies the rounding of healthy kernels."""


def compare(attempts: Sequence[Attempt], rounding: Rounding) -> ComparedAttempts:
    """Judge attempts that ran in turn on the step's own ranks and on others, ending on its own."""
    distances = [attempts[-1].distance(earlier, rounding) for earlier in attempts[:-1]]
    found = ComparedAttempts(
        confirmed=distances[-1] <= 1,
        repeats=max(distances[::2]) <= 1,
        is_stray=min(distances) > GROSS,
    )
    if attempts[0].ranks == 1 and not found.confirmed:
        return found  # With one rank, the model may just never repeat itself.
    if gross := _outlier(attempts, rounding, GROSS):
        is_broken = distances[-1] > GROSS and gross.follows_rank
        return replace(found, culprit=gross.rank, is_broken=is_broken)
    slight = _outlier(attempts, rounding, 1)
    return replace(found, culprit=slight.rank) if slight and slight.follows_rank else found


def _outlier(attempts: Sequence[Attempt], rounding: Rounding, tolerances: float) -> _Outlier | None:
    """Find the rank without whose work all rows would agree within so many tolerances.

    Of only two ranks that each stick to their answer, both fit. One is then named only if its
    answers are absurd for both shares, as the step may be suspect for the data of one.
    """
    differences: set[tuple[int, frozenset[int]]] = set()
    absurd_for: dict[int, set[int]] = defaultdict(set)
    for pair in combinations(attempts, 2):
        for share, answers in _origins(*pair, rounding, tolerances):
            differences.add((share, frozenset(rank for rank, _ in answers)))
            for rank, figures in answers:
                if (figures > _ABSURD).any():
                    absurd_for[rank].add(share)
    if not differences:
        return None
    shares, pairs = zip(*differences, strict=True)
    fitting = frozenset.intersection(*pairs)
    ranks = [rank for rank in fitting if len(fitting) == 1 or len(absurd_for[rank]) > 1]
    if len(ranks) != 1:
        return None
    return _Outlier(ranks[0], follows_rank=len({*shares}) > 1 or frozenset(ranks) in pairs)


def _origins(
    one: Attempt, other: Attempt, rounding: Rounding, tolerances: float
) -> Iterator[tuple[int, list[tuple[int, Tensor]]]]:
    """Yield each role in which two attempts began to differ, with its two ranks and their figures.

    Where ranks exchange values, that is a role at the first exchange at which any differs.
    """
    apart = rounding.of_rows(one.rows, other.rows) > tolerances
    if not (one.stages and other.stages):
        for share in apart.flatten(1).any(1).nonzero().flatten().tolist():
            figures = (each.rows[share][apart[share]] for each in (one, other))
            yield share, list(zip((one.rank_of(share), other.rank_of(share)), figures, strict=True))
    elif apart.any() or not one.stages.overflows_like(other.stages):
        for role, at in one.stages.first_differences(other.stages):
            sizes = one.stages.sizes[role, at], other.stages.sizes[role, at]
            yield role, list(zip((one.rank_of(role), other.rank_of(role)), sizes, strict=True))
