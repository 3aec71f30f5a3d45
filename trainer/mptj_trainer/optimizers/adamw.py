"""Fused AdamW on this rank's FP32 shards, with unscaling, clipping and skipping in one kernel."""

from typing import Any

import torch
from torch import Tensor

from mptj_api.spec import TrainingSpec
from mptj_trainer.parallel.sharding import ShardedModel, local_tensor
from mptj_trainer.stores.tensor_files import Slice

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Works on plain tensors that share the shards' memory, which spares DTensor's dispatch."""

    def __init__(self, sharded: ShardedModel, training: TrainingSpec) -> None:
        self._sharded = sharded
        self._max_norm = training.max_grad_norm
        weights = sharded.weights()
        self._trained = {
            name: weights[name] for name, p in sharded.parameters.items() if p.requires_grad
        }
        shards = [weight.local for weight in self._trained.values()]
        self._device = shards[0].device
        groups: list[dict[str, Any]] = [
            {"params": [shard for shard in shards if shard.dim() > 1]},
            {"params": [shard for shard in shards if shard.dim() == 1], "weight_decay": 0.0},
        ]
        self.adamw = torch.optim.AdamW(
            groups,
            betas=(training.betas[0], training.betas[1]),
            weight_decay=training.weight_decay,
            fused=True,
        )
        # Made now, so that a checkpoint has somewhere to load into before any step.
        for shard in shards:
            moments = {moment: torch.zeros_like(shard) for moment in _MOMENTS}
            self.adamw.state[shard] = {"step": shard.new_zeros(()), **moments}

    def moments(self) -> dict[str, Slice]:
        return {
            f"{moment}/{name}": Slice(self.adamw.state[w.local][moment], w.rows, w.shape)
            for name, w in self._trained.items()
            for moment in _MOMENTS
        }

    def forget(self) -> None:
        """A load may have failed midway."""
        for moment in self.moments().values():
            moment.local.zero_()

    def set_updates_so_far(self, count: int) -> None:
        for state in self.adamw.state.values():
            state["step"].fill_(count)

    def take_gradients(self) -> dict[str, Tensor]:
        """Take over the shards' gradients. They are still scaled."""
        taken, gradients = self._sharded.take_gradients(), {}
        for name, weight in self._trained.items():
            current = local_tensor(self._sharded.parameters[name])
            # FSDP may move a shard when it first runs, to pad or to pin it.
            if current.data_ptr() != weight.local.data_ptr():
                weight.local.data = current
            if name in taken and current.numel():
                gradients[name] = weight.local.grad = taken[name]
        return gradients

    def update(self, rate: float, scale: float, grad_norm: Tensor, skip: Tensor) -> None:
        """Apply the gradients unless `skip`. Both tensors stay on the device: nothing waits."""
        divisor = torch.full_like(grad_norm, scale)
        if self._max_norm:
            divisor *= ((grad_norm + 1e-6) / self._max_norm).clamp(min=1)
        # This is how `torch.amp.GradScaler` talks to a fused optimizer.
        self.adamw.grad_scale = divisor.to(self._device, torch.float32)  # type: ignore[attr-defined]
        self.adamw.found_inf = skip.to(self._device, torch.float32)  # type: ignore[attr-defined]
        for group in self.adamw.param_groups:
            group["lr"] = rate
        self.adamw.step()
        self.adamw.zero_grad()
