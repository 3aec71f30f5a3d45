"""The training loss: cross-entropy, summed over targets, without ever holding all the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from mptj_api.errors import BadInputError
from mptj_api.sizing.memory import rows_per_chunk
from mptj_trainer.model.balance import Balancer
from mptj_trainer.objectives.cross_entropy import cross_entropy

_PROBE_LENGTH = 16

ChunkLoss = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]


@dataclass(frozen=True)
class Head:
    """What a model does to turn its last hidden states into logits."""

    multiplier: float = 1.0
    cap: float | None = None

    @classmethod
    def guess(cls, config: Any) -> Self:
        scale = getattr(config, "logit_scale", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        return cls(scale / divisor, getattr(config, "final_logit_softcapping", None))

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = F.linear(hidden.to(weight.dtype), weight, bias)
        if self.multiplier != 1:
            logits = logits * self.multiplier
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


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
        chunk_loss: ChunkLoss,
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


class Objective(nn.Module):
    """A causal language model with its loss. This is the root that FSDP wraps."""

    def __init__(self, model: PreTrainedModel, logits_per_chunk: int) -> None:
        super().__init__()
        self.model = model
        self.head: Head | None = Head()
        """None for a model whose logits can only be had from its own forward pass."""
        self.chunk_loss: ChunkLoss = self._chunk_loss
        self.balancer: Balancer | None = None
        self.fp32_group: nn.Module | None = None
        """Calling it gathers the parameters that stay in FP32, for the whole pass."""
        self.head_group: nn.Module | None = None
        """Calling it gathers an output layer that is not tied, and passes hidden states on."""
        self.row_losses = torch.empty(0)
        """Of the last pass, each summed over its targets."""
        self._logits_per_chunk = logits_per_chunk

    def forward(
        self, inputs: Tensor, targets: Tensor | None, positions: Tensor | None, factor: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The summed loss times `factor`, to differentiate, and the plain sum."""
        arguments: dict[str, Any] = {"input_ids": inputs, "use_cache": False}
        if positions is not None:  # transformers keeps attention within each run of positions.
            arguments["position_ids"] = positions
        if self.fp32_group is not None:
            self.fp32_group()
        if self.head_group is not None and (targets is None or self.head is None):
            self.head_group()  # The model's own forward pass will use the layer.
        if targets is None:
            return self._both_logits(arguments)
        if self.balancer and self.training:
            self.balancer.begin_pass(targets, factor)
        scaled, losses = self._losses(arguments, targets, factor)
        self.row_losses = losses.detach().view_as(targets).sum(1)
        return scaled, self.row_losses.sum()

    def _losses(
        self, arguments: dict[str, Any], targets: Tensor, factor: float
    ) -> tuple[Tensor, Tensor]:
        """Their sum times `factor`, and that of each position."""
        if self.head is None:
            losses = cross_entropy(self.model(**arguments).logits, targets)
            return losses.sum() * factor, losses
        hidden, targets = self.model.base_model(**arguments)[0].flatten(0, 1), targets.flatten()
        if self.head_group is not None:
            hidden = self.head_group(hidden)
        layer = self.model.get_output_embeddings()
        rows = rows_per_chunk(self._logits_per_chunk, len(layer.weight))
        if torch.is_grad_enabled():
            both: tuple[Tensor, Tensor] = _ChunkedLoss.apply(  # type: ignore[no-untyped-call]
                hidden, layer.weight, layer.bias, targets, factor, rows, self.chunk_loss
            )
            return both
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        losses = torch.cat([self.chunk_loss(h, layer.weight, layer.bias, t) for h, t in chunks])
        return losses.sum() * factor, losses

    def probe(self, device: torch.device, *, packed: bool) -> None:
        """Check against the model's own forward pass what the config only suggests.

        Two rows differ in their first halves. Their logits show whether `Head` is the model's own
        and, if each half is a chat, whether the second can see the first.
        """
        half = _PROBE_LENGTH // 2
        inputs = torch.arange(1, _PROBE_LENGTH + 1, device=device).repeat(2, 1)
        inputs[1, :half] += _PROBE_LENGTH
        positions = torch.arange(half, device=device).repeat(2, 2) if packed else None
        self.head = Head.guess(self.model.config.get_text_config())
        theirs, ours = self(inputs, None, positions)
        if not _close(theirs, ours):
            self.head = None
        if packed and not _close(theirs[0, half:], theirs[1, half:]):
            raise BadInputError(
                f"{type(self.model).__name__} lets the chats in a packed row see each other. "
                "Set data.packing to false."
            )

    def _chunk_loss(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Tensor:
        assert self.head is not None
        return cross_entropy(self.head.logits(hidden, weight, bias), targets)

    def _both_logits(self, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The model's own logits, and `Head`'s from the same hidden states (empty if it can't)."""
        hidden: list[Tensor] = []
        with self.model.base_model.register_forward_hook(lambda _m, _i, out: hidden.append(out[0])):
            theirs = self.model(**arguments).logits
        layer = self.model.get_output_embeddings()
        plain = type(layer) is nn.Linear and hidden and hidden[0].shape[-1] == layer.in_features
        if not plain or self.head is None:
            return theirs, theirs.new_empty(0)
        return theirs, self.head.logits(hidden[0], layer.weight, layer.bias)


def _close(one: Tensor, other: Tensor) -> bool:
    """Equal but for rounding. Overflow is left for the first steps to find and to recover from."""
    if one.shape != other.shape:
        return False
    tolerance = 8 * torch.finfo(other.dtype).eps + 1e-5
    return not bool((one - other).abs().max() > tolerance * one.abs().max())
