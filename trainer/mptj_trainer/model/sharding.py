"""Spreading a model over the ranks, in the precision in force, and making its blocks fast."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from mptj_api.sizing.footprint import lighter
from mptj_api.sizing.memory import LOGITS_PER_CHUNK, shard_count
from mptj_api.spec import Checkpointing, JobSpec, Mode, Strategy, compute_dtype
from mptj_trainer.model import precision, tuning
from mptj_trainer.model.loss import Objective
from mptj_trainer.model.replicated_gradients import ReplicatedGradients
from mptj_trainer.ranks.world import World
from mptj_trainer.stores.tensor_files import Slice, shard_rows


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor under a sharded parameter or gradient, sharing its memory."""
    local = cast(DTensor, tensor)._local_tensor
    return getattr(local, "_tensor", local).detach()  # FP8 weights have a wrapper of their own.


@dataclass(frozen=True)
class ShardedModel:
    """The model as one rank has it."""

    objective: Objective
    blocks: list[nn.Module]
    parameters: dict[str, nn.Parameter]
    """The FP32 master shards, by transformers' names. A tied weight is here once."""
    mode: Mode
    strategy: Strategy
    shard: int
    shards: int
    """Ranks that share one copy of the model; this one holds part number `shard`."""
    gathers_fp8: bool
    replicated: ReplicatedGradients | None = None

    @property
    def model(self) -> PreTrainedModel:
        return self.objective.model

    def weights(self) -> dict[str, Slice]:
        return {
            name: Slice(local_tensor(p), shard_rows(len(p), self.shard, self.shards), (*p.shape,))
            for name, p in self.parameters.items()
        }

    def buffers(self) -> dict[str, torch.Tensor]:
        """Those that belong in a file. Every rank has them whole."""
        return {
            f"{prefix}.{name}".lstrip("."): buffer
            for prefix, module in self.model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }

    def begin_pass(self, *, last: bool) -> None:
        """Leave to a step's last pass all communication that saves no memory by coming sooner."""
        root = cast(FSDPModule, self.objective)
        root.set_requires_all_reduce(last)
        root.set_reshard_after_backward(last, recurse=not _reshards(self.strategy))
        if self.replicated:
            self.replicated.begin_pass(last=last)

    def take_gradients(self) -> dict[str, torch.Tensor]:
        """After a step's last pass: the shards' gradients, added up over all ranks."""
        if self.replicated:
            return self.replicated.take()
        gradients = {}
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                gradients[name], parameter.grad = local_tensor(parameter.grad), None
        return gradients

    def after_update(self) -> None:
        """Call whenever the master weights have changed."""
        if self.gathers_fp8:
            precision.refresh_fp8_scales(self.model)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.objective.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.objective.train()
            # With no backward pass, gathered weights would stay, and go stale.
            for module in (self.objective, *self.blocks):
                cast(FSDPModule, module).reshard()

    def tune(
        self, checkpointing: Checkpointing, *, compiled: bool, blocks: int | None = None
    ) -> None:
        """Wrap each block's `forward` alone: names stay plain, and FSDP's hooks stay outside.

        `checkpointing` is for the first so many blocks, or all. They are the last in the backward
        pass, when there is most room to recompute them.
        """
        for index, block in enumerate(self.blocks):
            level = checkpointing if blocks is None or index < blocks else lighter(checkpointing)
            forward = tuning.recomputing(block.forward, level)
            block.forward = tuning.compiled(forward) if compiled else forward
        if compiled:
            self.objective.chunk_loss = tuning.compiled(self.objective.chunk_loss)


def _reshards(strategy: Strategy) -> bool:
    return strategy in ("full", "hybrid")


def _find_blocks(model: nn.Module) -> list[nn.Module]:
    """The decoder's layers: the members of the list of modules with the most parameters."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=[]))


def _mesh(world: World, shards: int) -> DeviceMesh:
    if shards == world.size:
        return init_device_mesh(world.device.type, (shards,))
    sizes, names = (world.size // shards, shards), ("replicate", "shard")
    # Groups that a mesh makes would otherwise time out on torch's default, not on the job's.
    mesh = init_device_mesh(world.device.type, sizes, mesh_dim_names=names)
    for name in names:
        torch.distributed.distributed_c10d._set_pg_timeout(world.timeout, mesh.get_group(name))
    return mesh


def _materialize(model: nn.Module, device: torch.device, master_device: torch.device) -> None:
    """Give the shards memory, and keep the buffers' values, which `to_empty` would lose."""
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    model.to_empty(device=master_device)
    for module, name, buffer in buffers:
        module._buffers[name] = buffer.to(device)


def shard_model(
    model: PreTrainedModel, spec: JobSpec, mode: Mode, world: World, *, fp8_all_gather: bool = True
) -> ShardedModel:
    """Shard a model that is on the meta device. Its weights are then allocated, but not set."""
    strategy, on_gpu = spec.sharding.strategy, world.device.type == "cuda"
    shards = shard_count(strategy, world.size, world.local_size)
    blocks = _find_blocks(model)
    precision.cast_buffers(model, spec.precision.buffer_dtype or compute_dtype(mode))
    gathers_fp8 = False
    if mode == "fp8":
        pays = fp8_all_gather and shards > 1 and not spec.sharding.cpu_offload
        gather_over = shards if pays else None
        gathers_fp8 = precision.convert_to_fp8(blocks, gather_over, emulate=not on_gpu)
    objective = Objective(model, LOGITS_PER_CHUNK[world.device.type])
    reduce_dtype = precision.reduce_dtype(spec.precision, mode)
    shard = partial(
        fully_shard,
        mesh=_mesh(world, shards),
        mp_policy=MixedPrecisionPolicy(
            param_dtype=precision.DTYPES[compute_dtype(mode)],
            reduce_dtype=reduce_dtype,
            cast_forward_inputs=False,
        ),
        offload_policy=CPUOffloadPolicy(on_gpu) if spec.sharding.cpu_offload else OffloadPolicy(),
    )
    for block in blocks:
        # The last block's backward pass follows at once, so it keeps its weights.
        shard(block, reshard_after_forward=_reshards(strategy) and block is not blocks[-1])
    shard(objective, reshard_after_forward=False)  # One group, so tied embeddings stay tied.
    for module in (objective, *blocks):
        # The loss is already divided by the global count of targets: gradients must add up.
        if world.size > 1:  # Alone, FSDP would spend a pass over them to divide by one.
            cast(FSDPModule, module).set_gradient_divide_factor(1.0)
        cast(FSDPModule, module).set_force_sum_reduction_for_comms(True)
    host = torch.device("cpu")
    _materialize(objective, world.device, host if spec.sharding.cpu_offload else world.device)
    parameters = dict(model.named_parameters())
    replicated = None
    if shards == 1 and not spec.sharding.cpu_offload:
        modules = [*reversed(blocks), objective]
        replicated = ReplicatedGradients(model, modules, world.device, reduce_dtype)
    place = world.rank % shards, shards
    return ShardedModel(
        objective, blocks, parameters, mode, strategy, *place, gathers_fp8, replicated
    )
