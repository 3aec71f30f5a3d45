"""The losses and gradient norms of the last steps, and what is far above them."""

import math
from typing import Self

import torch
from torch import Tensor

from mptj_api.wire import Record

WINDOW_STEPS = 128
_LEAST_STEPS = 20
_EARLY_RATIO = 10
"""A spike is so many times the highest so far, until there are steps enough for a deviation."""
_DEVIATIONS = 6
_LEAST_LOSS_RISE = 0.05
_LEAST_NORM_RATIO = 2
"""These two are floors for the limits, in case the recent steps hardly differ."""


def limits_of(window: Tensor) -> Tensor:
    """Return the highest loss and norm that are no spike, from a row of both for each step."""
    if not len(window):
        return window.new_full((2,), torch.finfo(window.dtype).max)
    if len(window) < _LEAST_STEPS:
        return _EARLY_RATIO * window.amax(0)
    deviation, mean = torch.std_mean(window, 0)
    least = torch.stack([mean[0] + _LEAST_LOSS_RISE, mean[1] * _LEAST_NORM_RATIO])
    return torch.maximum(mean + _DEVIATIONS * deviation, least)


class Recent(Record):
    """The last steps' figures. Checkpoints hold them, so a resumed run finds the same spikes."""

    steps: tuple[tuple[float, float], ...] = ()
    """The loss and the gradient norm of each finite step, oldest first."""
    last_was_spike: bool = False

    def window(self) -> Tensor:
        return torch.tensor(self.steps, dtype=torch.float64).view(-1, 2)

    def limits(self) -> tuple[float, float]:
        loss, grad_norm = limits_of(self.window()).tolist()
        return loss, grad_norm

    def after(self, loss: float, grad_norm: float, *, spike: bool) -> Self:
        """Add a step. A lone spike is clamped to its limit first, or it would hide the next.

        A lasting rise is not clamped, and so becomes usual within a few steps.
        """
        if not math.isfinite(loss + grad_norm):
            return self
        if spike and not self.last_was_spike:
            loss, grad_norm = map(min, (loss, grad_norm), self.limits())
        steps = (*self.steps, (loss, grad_norm))[-WINDOW_STEPS:]
        return self.but(steps=steps, last_was_spike=spike)
