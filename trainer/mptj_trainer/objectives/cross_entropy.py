"""Cross-entropy at each position, whose backward pass works in place."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mptj_trainer.data import IGNORED


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the FP32 loss at each position, flattened. It is 0 where there is no target."""
    logits, targets = logits.float().flatten(0, -2), targets.flatten()
    if torch.compiler.is_compiling():  # The compiler fuses torch's own form.
        return F.cross_entropy(logits, targets, reduction="none")
    losses: Tensor = _InPlace.apply(logits, targets)  # type: ignore[no-untyped-call]
    return losses


class _InPlace(torch.autograd.Function):
    """Turns the saved log-probabilities into the gradient. torch's backward pass fills two more
    tensors of that size, one of them with zeros."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        log_probabilities = logits.log_softmax(1)
        ctx.save_for_backward(log_probabilities, targets)
        return F.nll_loss(log_probabilities, targets, reduction="none")

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, None]:
        log_probabilities, targets = ctx.saved_tensors
        weights = outer[0].masked_fill(targets == IGNORED, 0)[:, None]
        gradient = log_probabilities.exp_().mul_(weights)
        return gradient.scatter_add_(1, targets.clamp(min=0)[:, None], -weights), None
