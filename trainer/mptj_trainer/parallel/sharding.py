"""Sharding a model with FSDP, and the model as one rank then has it."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    FSDPModule,
)
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import PreTrainedModel

from mptj_api.sizing.footprint import lighter
from mptj_api.sizing.memory import Choice
from mptj_api.spec import JobSpec, Mode, Strategy
from mptj_trainer.model import balance, lora, precision
from mptj_trainer.model.conversion import Converted
from mptj_trainer.model.decoder import Decoder
from mptj_trainer.model.source.parts import find_blocks
from mptj_trainer.parallel import long_rows, tuning
from mptj_trainer.parallel.groups import make_groups, reshards_blocks
from mptj_trainer.parallel.mesh import Mesh
from mptj_trainer.parallel.replicated_gradients import ReplicatedGradients
from mptj_trainer.ranks.exchanges import EXCHANGES
from mptj_trainer.stores.tensor_files import Slice


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor that shares the memory of a parameter or gradient, sharded or not."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return getattr(local, "_tensor", local).detach()  # FP8 weights have a wrapper of their own.


@dataclass(frozen=True)
class ShardedModel:
    """The model as one rank has it."""

    decoder: Decoder
    blocks: list[nn.Module]
    parameters: dict[str, nn.Parameter]
    """The shards, by transformers' names: FP32 masters, unless frozen. Tied names count once."""
    plain: PreTrainedModel
    """The model with the names and shapes of its files, which LoRA and spread experts change."""
    shapes: dict[str, torch.Size]
    """The parameters' whole shapes."""
    device_mesh: DeviceMesh
    mode: Mode
    strategy: Strategy
    mesh: Mesh
    replicated: ReplicatedGradients | None
    in_fp32: frozenset[str]
    """The parameters and buffers that no mode rounds."""
    adapter: lora.Adapter | None
    gathers_fp8: bool
    scales_rows: bool
    """Whether FP8 has a scale for each row of a tensor, and not one for the whole tensor."""

    @property
    def model(self) -> PreTrainedModel:
        return self.decoder.model

    def weights(self) -> dict[str, Slice]:
        return {
            name: Slice(self.local(name), self.mesh.own_rows(shape[0]), (*shape,))
            for name, shape in self.shapes.items()
        }

    def local(self, name: str) -> torch.Tensor:
        """Return this rank's rows of a parameter, as a plain tensor that shares their memory."""
        return self._own_rows(name, self.parameters[name])

    def whole(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """Gather a parameter on every rank's device."""
        own, shape = self.local(name).to(self.mesh.world.device, dtype), self.shapes[name]
        if not isinstance(self.parameters[name], DTensor):
            return own
        placements = [*[Replicate()] * (self.device_mesh.ndim - 1), Shard(0)]
        stride = torch.empty(shape, device="meta").stride()
        spread = DTensor.from_local(own, self.device_mesh, placements, shape=shape, stride=stride)
        return spread.full_tensor()

    def _own_rows(self, name: str, sharded: torch.Tensor) -> torch.Tensor:
        """Return a shard without the padding that a pool of experts has."""
        local = local_tensor(sharded)
        if self.mesh.layout.expert == 1:
            return local
        return local[: len(self.mesh.own_rows(self.shapes[name][0]))]

    def play(self, mesh: Mesh) -> None:
        """Take the stretch and the experts that `mesh` gives this rank, from the next pass on."""
        EXCHANGES.context_places = mesh.places(mesh.layout.context)
        EXCHANGES.expert_places = mesh.places(mesh.layout.expert)
        if (context := mesh.context).size > 1:
            self.decoder.split.take(context.index)

    def trained(self) -> dict[str, Slice]:
        """Return the weights that a checkpoint holds."""
        names = self.adapter.trained if self.adapter else self.parameters
        return {name: each for name, each in self.weights().items() if name in names}

    def buffers(self) -> dict[str, torch.Tensor]:
        """Return the persistent buffers. Every rank has them whole."""
        return {
            f"{prefix}.{name}".lstrip("."): buffer
            for prefix, module in self.model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }

    def begin_pass(self, *, last: bool) -> None:
        """Leave to a step's last pass all communication that saves no memory by coming sooner."""
        root = cast(FSDPModule, self.decoder)
        root.set_requires_all_reduce(last)
        resharded = set(self.blocks if reshards_blocks(self.strategy) else ())
        for module in self.decoder.modules():
            if isinstance(module, FSDPModule) and module not in resharded:
                module.set_reshard_after_backward(last, recurse=False)
        if self.replicated:
            self.replicated.begin_pass(last=last)

    def take_gradients(self) -> dict[str, torch.Tensor]:
        """Take the shards' summed gradients after a step's last pass, in the parameters' order."""
        if self.replicated:
            taken = self.replicated.take()
        else:
            taken = {}
            for name, parameter in self.parameters.items():
                if parameter.grad is not None:
                    taken[name], parameter.grad = self._own_rows(name, parameter.grad), None
        return {n: taken[n] for n in self.parameters if n in taken and taken[n].numel()}

    def drop_gradients(self) -> None:
        """Forget the gradients of passes that belong to no step."""
        if self.replicated:
            self.replicated.drop()
        for parameter in self.parameters.values():
            parameter.grad = None

    def after_update(self) -> None:
        """Refresh what is derived from the master weights. Call this whenever they change."""
        if self.gathers_fp8:
            precision.refresh_fp8_scales(self.model)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.decoder.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.decoder.train()
            # With no backward pass, gathered weights would stay, and go stale.
            for module in self.decoder.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def tune(self, choice: Choice, mlps: Collection[str], *, compiled: bool) -> None:
        """Wrap each block's `forward` alone: names stay plain, and FSDP's hooks stay outside.

        Recomputation and offloading go to the first blocks. Those are the last in the backward
        pass, when there is most room for them. `mlps` names the classes of the layers to tile.
        """
        lora_rank = self.adapter.config.r if self.adapter else None
        expert_counts = set(balance.mixtures(self.blocks).values())
        for index, block in enumerate(self.blocks):
            for layer in block.children() if choice.tiled else ():
                if type(layer).__name__ in mlps:
                    long_rows.tile(layer)
            level = choice.checkpointing
            level = level if index < choice.recomputed_blocks else lighter(level)
            forward = tuning.recomputing(block.forward, level, lora_rank, expert_counts)
            if compiled:
                forward = self.compile(forward, exact_casts=self.scales_rows)
            if index < choice.offloaded_blocks:
                forward = long_rows.InputOnHost(forward)
            block.forward = forward

    def compile(self, forward: tuning.Forward, *, exact_casts: bool = False) -> tuning.Forward:
        """Compile a function with the compiler's limits for this model."""
        has_experts = bool(balance.mixtures(self.blocks))
        return tuning.compiled(forward, exact_casts=exact_casts, has_experts=has_experts)


def shard(converted: Converted, spec: JobSpec, mesh: Mesh) -> ShardedModel:
    """Shard a model that is on the meta device. Its weights are then allocated, but not set."""
    model, mode, device = converted.model, converted.mode, mesh.world.device
    decoder, offloads = Decoder(model), spec.sharding.cpu_offload
    shapes = {lora.plain_name(name): each.shape for name, each in model.named_parameters()}
    plain = converted.adapter.plain if converted.adapter else model
    if plain is model and mesh.layout.expert > 1:
        plain = copy.deepcopy(model)
    device_mesh = mesh.make_device_mesh()
    if mesh.layout.context > 1:
        EXCHANGES.context = mesh.make_neighbours(mesh.layout.context)
    modules = make_groups(decoder, converted, spec, mesh, device_mesh)
    _materialize(decoder, device, master_device=torch.device("cpu") if offloads else device)
    parameters = {lora.plain_name(name): each for name, each in model.named_parameters()}
    for name, parameter in parameters.items() if mesh.layout.expert > 1 else ():
        # Nothing loads the padding in a pool of experts.
        local_tensor(parameter)[len(mesh.own_rows(shapes[name][0])) :].zero_()
    replicated = None
    if mesh.layout.shards == 1 and not offloads:
        reduce_dtype = precision.reduce_dtype(spec.precision, mode)
        replicated = ReplicatedGradients(model, modules, device, reduce_dtype)
    return ShardedModel(
        decoder=decoder,
        blocks=find_blocks(model),
        parameters=parameters,
        plain=plain,
        shapes=shapes,
        device_mesh=device_mesh,
        mode=mode,
        strategy=spec.sharding.strategy,
        mesh=mesh,
        replicated=replicated,
        in_fp32=converted.in_fp32,
        adapter=converted.adapter,
        gathers_fp8=converted.gathers_fp8,
        scales_rows=mode == "fp8" and spec.precision.fp8_settings.recipe == "rowwise",
    )


def _materialize(model: nn.Module, device: torch.device, master_device: torch.device) -> None:
    """Give the shards memory, and keep the buffers' values, which `to_empty` would lose."""
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    for parameter in model.parameters():
        if not isinstance(parameter, DTensor):  # In place, or `to_empty` would undo a tie.
            real = torch.empty_like(parameter, device=master_device)
            torch.utils.swap_tensors(parameter, nn.Parameter(real, parameter.requires_grad))
    model.to_empty(device=master_device)
    for module, name, buffer in buffers:
        module._buffers[name] = buffer.to(device)
