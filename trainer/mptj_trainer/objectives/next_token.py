"""The next-token objective: cross-entropy over the targets, without holding all the logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mptj_api.sizing.memory import rows_per_chunk
from mptj_trainer.data import IGNORED, Batch
from mptj_trainer.model.decoder import Decoder, Head, Pass
from mptj_trainer.objectives.base import PassLoss
from mptj_trainer.objectives.cross_entropy import cross_entropy
from mptj_trainer.parallel.tuning import Forward


class NextToken:
    def __init__(
        self, logits_per_chunk: int, compiler: Callable[[Forward], Forward] | None
    ) -> None:
        self._logits_per_chunk = logits_per_chunk
        self._chunk_loss = compiler(_chunk_loss) if compiler else _chunk_loss

    def count(self, batch: Batch) -> int:
        return int((batch.targets != IGNORED).sum())

    def loss(self, decoder: Decoder, batch: Pass, factor: float) -> PassLoss:
        if decoder.balancer and decoder.training:
            decoder.balancer.begin_pass(batch.targets, factor)
        scaled, losses = self.losses(decoder, batch, factor)
        return PassLoss(scaled, by_row=losses.detach().view(len(batch.targets), -1).sum(1))

    def losses(self, decoder: Decoder, batch: Pass, factor: float) -> tuple[Tensor, Tensor]:
        """Return the summed loss times `factor`, and the loss at each of this rank's positions."""
        targets = decoder.split.own(batch.targets).flatten()
        if decoder.head is None:
            losses = cross_entropy(decoder.logits(batch), targets)
            return losses.sum() * factor, losses
        hidden = decoder.hidden_states(batch)
        layer = decoder.model.get_output_embeddings()
        rows = rows_per_chunk(self._logits_per_chunk, len(layer.weight))
        chunk_loss = partial(self._chunk_loss, decoder.head)
        if torch.is_grad_enabled():
            both: tuple[Tensor, Tensor] = _ChunkedLoss.apply(  # type: ignore[no-untyped-call]
                hidden, layer.weight, layer.bias, targets, factor, rows, chunk_loss
            )
            return both
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        losses = torch.cat([chunk_loss(h, layer.weight, layer.bias, t) for h, t in chunks])
        return losses.sum() * factor, losses


def _chunk_loss(
    head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
) -> Tensor:
    return cross_entropy(head.logits(hidden, weight, bias), targets)


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so they are neither kept nor redone."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        factor: float,
        rows: int,
        chunk_loss: Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        trains = ctx.needs_input_grad[1]  # With LoRA it is frozen, and a product is spared.
        layer = [t.detach().requires_grad_(trains) for t in (weight, bias) if t is not None]
        leaf_bias, shared = None if bias is None else layer[1], layer if trains else []
        parts: list[Tensor] = []
        hidden_grads: list[Tensor] = []
        sums: list[Tensor] = []
        for chunk, chunk_targets in zip(hidden.split(rows), targets.split(rows), strict=True):
            leaf = chunk.detach().requires_grad_()
            # Autograd's own thread would let go of the gradients at no set time.
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                loss = chunk_loss(leaf, layer[0], leaf_bias, chunk_targets)
                hidden_grad, *grads = torch.autograd.grad(loss.sum() * factor, [leaf, *shared])
            parts.append(loss.detach())
            hidden_grads.append(hidden_grad)
            sums = [a.float().add_(b) for a, b in zip(sums, grads, strict=True)] if sums else grads
            del grads  # As large as the output layer: not to be held through the next chunk.
        ctx.save_for_backward(torch.cat(hidden_grads), *(grad.to(weight.dtype) for grad in sums))
        ctx.mark_non_differentiable(losses := torch.cat(parts))
        return losses.sum() * factor, losses

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        grads = [grad.mul_(outer[0]) for grad in ctx.saved_tensors]
        return (*grads, *[None] * (7 - len(grads)))
