"""One optimizer step, and one evaluation pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from mptj_api.spec import compute_dtype
from mptj_trainer.model.precision import DTYPES
from mptj_trainer.numerics.evidence import RowGradients
from mptj_trainer.optimizers.adamw import Optimizer
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.ranks.world import World
from mptj_trainer.step.feed import Share
from mptj_trainer.step.measurements import count_underflow


@dataclass(frozen=True)
class StepResult:
    """What all ranks found, left on the device until somebody needs it."""

    sums: Tensor
    targets: int
    tokens: int
    scale: float
    own_tokens: int = 0
    rows: Tensor | None = None
    """This rank's alone: each row's summed loss, and the norm of its gradient."""
    withheld: Tensor | None = None

    @property
    def was_withheld(self) -> bool:
        """Waits for the GPU."""
        return self.withheld is not None and bool(self.withheld)

    def figures(self) -> Tensor:
        """The loss and the gradient norm, on the device."""
        return torch.stack([self.sums[0] / max(self.targets, 1), self.sums[1].sqrt() / self.scale])

    def sent_to_host(self) -> "StepResult":
        """One that can be read without a wait, once the device has come so far."""
        withheld = None if self.withheld is None else self.withheld.to("cpu", non_blocking=True)
        return replace(self, sums=self.sums.to("cpu", non_blocking=True), withheld=withheld)

    def read(self) -> tuple[float, float, float | None]:
        """The loss, the gradient norm, and the share of underflow if sampled. Waits for the GPU."""
        loss_sum, squares, underflowed, sampled = self.sums.tolist()
        loss, norm = loss_sum / max(self.targets, 1), math.sqrt(squares) / self.scale
        return loss, norm, underflowed / sampled if sampled else None


class Stepper:
    def __init__(
        self,
        sharded: ShardedModel,
        optimizer: Optimizer,
        world: World,
        before_update: Callable[[], None] = lambda: None,
    ) -> None:
        self._before_update = before_update
        self._sharded, self._optimizer, self._world = sharded, optimizer, world
        self._row_gradients = RowGradients(sharded.blocks)
        # Embeddings are left out of the underflow sample: their unused rows are truly zero.
        in_blocks = {id(p) for block in sharded.blocks for p in block.parameters() if p.dim() > 1}
        self._sampled = {name for name, p in sharded.parameters.items() if id(p) in in_blocks}

    def train(
        self,
        share: Share,
        *,
        targets: int,
        tokens: int,
        rate: float,
        scale: float,
        sample: bool,
        gate: Callable[[Tensor], Tensor] | None = None,
    ) -> StepResult:
        """Take a step, unless `gate` withholds it for its loss and gradient norm.

        `targets` and `tokens` are those of the global batch.
        """
        result = self.compute(share, targets, tokens, scale, sample=sample)
        withheld = gate(result.figures()) if gate else None
        self.update(result, rate, False if withheld is None else withheld)
        return replace(result, withheld=withheld)

    def compute(
        self, share: Share, targets: int, tokens: int, scale: float, *, sample: bool
    ) -> StepResult:
        """A step's passes. `update` must follow."""
        world, sharded = self._world, self._sharded
        sums = torch.zeros(4, dtype=torch.float64, device=world.device)
        passes, rows = share.passes(world.device), []
        for index, batch in enumerate(passes):
            sharded.begin_pass(last=index == len(passes) - 1)
            row_norms = self._row_gradients.begin_pass(batch[0])
            scaled_loss, loss_sum = sharded.objective(*batch, scale / max(targets, 1))
            scaled_loss.backward()
            sums[0] += loss_sum
            rows.append(torch.stack([sharded.objective.row_losses, row_norms], 1))
            world.channel.tick()
        gradients = self._optimizer.take_gradients()
        replicas = world.size // sharded.shards
        if gradients:
            norms = torch.stack(torch._foreach_norm(list(gradients.values())))
            sums[1] += norms.double().square().sum() / replicas
        if sample:
            sampled = (gradient for name, gradient in gradients.items() if name in self._sampled)
            underflowed, count = count_underflow(sampled, DTYPES[compute_dtype(sharded.mode)])
            sums[2] += underflowed  # Assigning a number would wait for the device.
            sums[3] += count
        # Over the whole world and not the shards alone, so that replicas can't decide apart.
        if world.size > 1:
            dist.all_reduce(sums)
        by_row = share.in_row_order(torch.cat(rows))
        return StepResult(sums, targets, tokens, scale, share.workload, by_row)

    def update(self, result: StepResult, rate: float, withhold: Tensor | bool) -> None:
        """Apply the gradients if they are finite and not withheld, and let go of them."""
        sums, scale = result.sums, result.scale
        skip = ~sums[:2].sum().isfinite() | withhold
        self._before_update()
        self._optimizer.update(rate, scale, sums[1].sqrt() / scale, skip)
        self._sharded.after_update()

    def loss_sum(self, share: Share) -> Tensor:
        """This rank's summed loss. Call it within `ShardedModel.evaluating`."""
        losses = [self._sharded.objective(*batch)[1] for batch in share.passes(self._world.device)]
        return torch.stack(losses).double().sum()
