"""How far the results of two healthy GPUs may differ, since they can run different kernels.

Kernels add up in different orders, and every later rounding to the compute precision amplifies the
difference. `benchmarks/rounding.py` measures the outcome. For SmolLM2-135M-Instruct on a CPU, the
noise in a target's loss was up to 0.01 in FP16, 0.06 in BF16 and 0.31 in FP8; `NOISE` is set above.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mptj_api.spec import Mode

NOISE: dict[Mode, float] = {"fp32": 0.02, "fp16": 0.02, "bf16": 0.1, "fp8": 0.35}
"""The standard deviation of one target's loss, in nats. TF32 has as many digits as FP16."""
_DEVIATIONS = 6
_LEAST_LOSS_SHARE = 0.01
_LEAST_NORM_SHARE = 0.1
_NORM_NOISE_OF_ANY_ROW = 0.15
_NORM_NOISE_OF_ONE_TARGET = 0.5
"""A row's log norm has these multiples of `NOISE`. The second averages out over its targets."""
GROSS = 10
"""A difference of so many tolerances is a gross error."""


@dataclass(frozen=True)
class Rounding:
    """The tolerances for one step."""

    mode: Mode
    targets: Tensor
    """The number of targets in each row, as shares by rows."""

    def of_rows(self, one: Tensor, other: Tensor) -> Tensor:
        """Return the differences, in tolerances, of two tables of rows' summed losses and norms."""
        return self._differences(one, other, self.targets)

    def of_totals(self, one: Tensor, other: Tensor) -> Tensor:
        """Return the differences, in tolerances, of two results for a step's mean loss and norm."""
        targets = self.targets.sum().clamp(min=1)
        to_sum = torch.tensor([int(targets), 1])
        return self._differences(one * to_sum, other * to_sum, targets)

    def _differences(self, one: Tensor, other: Tensor, targets: Tensor) -> Tensor:
        """Compare figures. Infinities agree, and a row near zero gets the mean row's scale."""
        lower = one.minimum(other)
        mean = lower.masked_fill(lower.isinf(), math.nan).view(-1, 2).nanmean(0).nan_to_num()
        loss, norm = (lower + mean).unbind(-1)
        noise, root = _DEVIATIONS * NOISE[self.mode], targets.clamp(min=1).sqrt()
        norm_noise = noise * (_NORM_NOISE_OF_ANY_ROW + _NORM_NOISE_OF_ONE_TARGET / root)
        loss_tolerance = _LEAST_LOSS_SHARE * loss + noise * root
        norm_tolerance = (_LEAST_NORM_SHARE + norm_noise.expm1()) * norm
        differences = (one - other).abs() / torch.stack([loss_tolerance, norm_tolerance], -1)
        return differences.masked_fill(one == other, 0)
