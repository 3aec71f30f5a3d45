"""One optimizer step, and the forward passes of an evaluation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from mptj_api.spec import compute_dtype
from mptj_trainer.model.decoder import Pass
from mptj_trainer.model.precision import DTYPES
from mptj_trainer.numerics.evidence import RowGradients
from mptj_trainer.objectives.base import Objective, PassLoss
from mptj_trainer.optimizers.base import Optimizer
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.ranks.exchanges import EXCHANGES
from mptj_trainer.step.buckets import PassPlan
from mptj_trainer.step.feed import Share
from mptj_trainer.step.measurements import count_underflow

_LOSS, _SQUARED_NORM, _UNDERFLOWED, _SAMPLED = range(4)
_Gate = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class StepOrder:
    """All that is needed to take a step, or to take it again."""

    step: int
    batch: NDArray[np.int64]
    """The numbers of the step's rows. Their tokens would hold pinned memory until it is read."""
    divisor: int
    tokens: int
    """The tokens of the global batch."""
    logged: bool
    plan: PassPlan


@dataclass(frozen=True)
class StepResult:
    """What all ranks found in a step, left on the device until the host needs it."""

    sums: Tensor
    """The summed loss, the gradient's squared norm, and the underflowed and sampled values."""
    order: StepOrder
    scale: float
    own_tokens: int
    rows: Tensor
    """For each of this rank's rows: its summed loss, and the norm of its gradient."""
    trace: Tensor
    """A sketch of each tensor that this rank sent to others inside the blocks."""
    withheld: Tensor | None = None

    @property
    def was_withheld(self) -> bool:
        """Whether the gate withheld the update. Asking waits for the device."""
        return self.withheld is not None and bool(self.withheld)

    def grad_norm(self) -> Tensor:
        return self.sums[_SQUARED_NORM].sqrt() / self.scale

    def figures(self) -> Tensor:
        """Return the loss and the gradient norm, on the device."""
        return torch.stack([self.sums[_LOSS] / max(self.order.divisor, 1), self.grad_norm()])

    def sent_to_host(self) -> "StepResult":
        """Return a copy that can be read without a wait, once the device has come so far."""
        withheld = None if self.withheld is None else self.withheld.to("cpu", non_blocking=True)
        return replace(self, sums=self.sums.to("cpu", non_blocking=True), withheld=withheld)

    def read(self) -> tuple[float, float, float | None]:
        """Wait for the device. Return the loss, the gradient norm, and any share of underflow."""
        loss_sum, squares, underflowed, sampled = self.sums.tolist()
        loss, norm = loss_sum / max(self.order.divisor, 1), math.sqrt(squares) / self.scale
        return loss, norm, underflowed / sampled if sampled else None


class Stepper:
    def __init__(
        self,
        sharded: ShardedModel,
        objective: Objective,
        optimizer: Optimizer,
        *,
        max_grad_norm: float,
        before_update: Callable[[], None],
    ) -> None:
        self._sharded, self._objective, self._optimizer = sharded, objective, optimizer
        self._max_grad_norm, self._before_update = max_grad_norm, before_update
        self._world = sharded.mesh.world
        self._row_gradients = RowGradients(sharded.blocks)
        self._gradients: dict[str, Tensor] = {}
        """The scaled gradients, from `compute` until `update`."""
        # Embeddings are left out of the underflow sample: their unused rows are truly zero.
        in_blocks = {id(p) for block in sharded.blocks for p in block.parameters() if p.dim() > 1}
        self._sampled = {name for name, p in sharded.parameters.items() if id(p) in in_blocks}

    def train(
        self, share: Share, order: StepOrder, *, rate: float, scale: float, gate: _Gate | None
    ) -> StepResult:
        """Take a step, unless `gate` withholds the update for its loss and gradient norm."""
        result = self.compute(share, order, scale)
        withheld = gate(result.figures()) if gate else None
        self.update(result, rate, False if withheld is None else withheld)
        return replace(result, withheld=withheld)

    def compute(self, share: Share, order: StepOrder, scale: float) -> StepResult:
        """Run a step's forward and backward passes. `update` must follow."""
        world, sharded = self._world, self._sharded
        sums = torch.zeros(4, dtype=torch.float64, device=world.device)
        passes, rows = share.passes(world.device), []
        with EXCHANGES.tracing() as trace:
            for index, batch in enumerate(passes):
                sharded.begin_pass(last=index == len(passes) - 1)
                row_norms = self._row_gradients.begin_pass(batch.inputs)
                loss = self._forward(batch, factor=scale / max(order.divisor, 1))
                EXCHANGES.note(loss.by_row)
                loss.scaled.backward()
                EXCHANGES.note(row_norms)
                sums[_LOSS] += loss.by_row.sum()
                rows.append(torch.stack([loss.by_row, row_norms], 1))
                world.channel.tick()
        self._gradients = gradients = sharded.take_gradients()
        if gradients:
            norms = torch.stack(torch._foreach_norm(list(gradients.values())))
            sums[_SQUARED_NORM] += norms.double().square().sum() / sharded.mesh.layout.replicas
        if order.logged:
            sampled = (gradient for name, gradient in gradients.items() if name in self._sampled)
            underflowed, count = count_underflow(sampled, DTYPES[compute_dtype(sharded.mode)])
            sums[_UNDERFLOWED] += underflowed  # Assigning a number would wait for the device.
            sums[_SAMPLED] += count
        # Over the whole world and not the shards alone, so that replicas can't decide apart.
        if world.size > 1:
            dist.all_reduce(sums)
        return StepResult(
            sums,
            order,
            scale,
            own_tokens=share.workload,
            rows=share.in_row_order(torch.cat(rows)),
            trace=torch.stack(trace) if trace else torch.empty(0),
        )

    def update(self, result: StepResult, rate: float, withhold: Tensor | bool) -> None:
        """Unscale, clip and apply the gradients if they are finite and not withheld. Free them."""
        skip = ~result.sums[_LOSS : _SQUARED_NORM + 1].sum().isfinite() | withhold
        self._before_update()
        grad_norm = result.grad_norm()
        divisor = torch.full_like(grad_norm, result.scale)
        if self._max_grad_norm:
            divisor *= ((grad_norm + 1e-6) / self._max_grad_norm).clamp(min=1)
        self._optimizer.update(self._gradients, rate=rate, divisor=divisor, skip=skip)
        self._gradients = {}
        self._sharded.after_update()

    def loss_sum(self, share: Share) -> Tensor:
        """Return this rank's summed loss. Call this within `ShardedModel.evaluating`."""
        passes = share.passes(self._world.device)
        losses = [self._forward(batch, factor=1.0).by_row.sum() for batch in passes]
        return torch.stack(losses).double().sum()

    def _forward(self, batch: Pass, *, factor: float) -> PassLoss:
        loss: PassLoss = self._sharded.decoder(batch, partial(self._objective.loss, factor=factor))
        return loss
