"""Fused AdamW on this rank's FP32 shards, with unscaling, clipping and skipping in one kernel."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mptj_api.spec import TrainingSpec
from mptj_trainer.model.source.build import ModelBuild
from mptj_trainer.optimizers.decay import decayed
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.stores.tensor_files import Slice

_MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW:
    """Works on plain tensors that share the shards' memory, which spares DTensor's dispatch."""

    def __init__(self, sharded: ShardedModel, training: TrainingSpec, build: ModelBuild) -> None:
        self._sharded = sharded
        weights = sharded.weights()
        self._trained = {
            name: weights[name] for name, p in sharded.parameters.items() if p.requires_grad
        }
        shards = [weight.local for weight in self._trained.values()]
        self._device = shards[0].device
        matrices, named = decayed(sharded.model, build), self._trained.items()
        groups: list[dict[str, Any]] = [
            {"params": [w.local for name, w in named if name in matrices]},
            {"params": [w.local for name, w in named if name not in matrices], "weight_decay": 0.0},
        ]
        self._fused = torch.optim.AdamW(
            groups,
            betas=(training.betas[0], training.betas[1]),
            weight_decay=training.weight_decay,
            fused=True,
        )
        for shard in shards:
            moments = {moment: torch.zeros_like(shard) for moment in _MOMENTS}
            self._fused.state[shard] = {"step": shard.new_zeros(()), **moments}

    def state(self) -> dict[str, Slice]:
        return {
            f"{moment}/{name}": Slice(self._fused.state[w.local][moment], w.rows, w.shape)
            for name, w in self._trained.items()
            for moment in _MOMENTS
        }

    def set_updates_so_far(self, count: int) -> None:
        for state in self._fused.state.values():
            state["step"].fill_(count)

    def update(
        self, gradients: Mapping[str, Tensor], *, rate: float, divisor: Tensor, skip: Tensor
    ) -> None:
        for name, weight in self._trained.items():
            current = self._sharded.local(name)
            # FSDP may move a shard when it first runs, to pad or to pin it.
            if current.data_ptr() != weight.local.data_ptr():
                weight.local.data = current
            weight.local.grad = gradients.get(name)
        # This is how `torch.amp.GradScaler` talks to a fused optimizer.
        self._fused.grad_scale = divisor.to(self._device, torch.float32)  # type: ignore[attr-defined]
        self._fused.found_inf = skip.to(self._device, torch.float32)  # type: ignore[attr-defined]
        for group in self._fused.param_groups:
            group["lr"] = rate
        self._fused.step()
        self._fused.zero_grad()
