"""Where two attempts at a step began to differ, in a layout whose ranks exchange values."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mptj_api.sizing.layout import Layout

_ONSET = 0.05
"""A difference counts as begun at this share of the largest. Below lies the kernels' rounding."""


def shifts(layout: Layout, local_size: int) -> tuple[int, int]:
    """Return how far work moves for each of two replays: to another worker, where it can.

    Only widths that the spec sets can fail to nest. Work may then have to stay put.
    """
    unit = 1 if layout.nests else math.lcm(layout.context, layout.expert)
    moves = [*range(unit, layout.ranks, unit)]
    moves = [by for by in moves if by >= local_size] or moves or [0]
    return moves[0], moves[:2][-1]


@dataclass(frozen=True)
class Stages:
    """A sketch of what was sent at each exchange of a step, as roles by exchanges by values.

    A role is the work that one rank has in the step itself. In a replay, another rank may do it.
    """

    sketches: Tensor
    ranks: list[int]
    """The rank that played each role."""

    @property
    def sizes(self) -> Tensor:
        """The sketches' norms, as roles by exchanges. One that is not finite is infinite."""
        norms: Tensor = torch.linalg.vector_norm(self.sketches, dim=-1)
        return norms.nan_to_num(math.inf, math.inf)

    def overflows_like(self, other: "Stages") -> bool:
        return torch.equal(self.sizes.isinf(), other.sizes.isinf())

    def first_differences(self, other: "Stages") -> list[tuple[int, int]]:
        """Return the roles that differ at the first exchange where any does, each with it."""
        ours, theirs = self.sizes, other.sizes
        lower = ours.minimum(theirs)
        mean = lower.masked_fill(lower.isinf(), math.nan).nanmean(0).nan_to_num()
        apart = torch.linalg.vector_norm(self.sketches - other.sketches, dim=-1) / (lower + mean)
        apart = apart.nan_to_num(0).where(ours.isinf() == theirs.isinf(), 1).clamp(max=1)
        found = (_ONSET * apart.max() < apart.T).nonzero().tolist()
        return [(role, at) for at, role in found if at == found[0][0]]
