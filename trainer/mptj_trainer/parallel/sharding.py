"""Spreading a model over the ranks, in the precision in force, and making its blocks fast."""

import warnings
from collections import Counter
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
from mptj_trainer.model import balance, lora, precision
from mptj_trainer.model.decoder import Objective
from mptj_trainer.model.fp8_layers import excluded_layers
from mptj_trainer.model.source.build import PLAIN_BUILD, ModelBuild
from mptj_trainer.model.source.empty import kept_in_fp32
from mptj_trainer.model.source.parts import find_blocks
from mptj_trainer.parallel import tuning
from mptj_trainer.parallel.replicated_gradients import ReplicatedGradients
from mptj_trainer.ranks.world import World
from mptj_trainer.stores.tensor_files import Slice, shard_rows


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor under a parameter or gradient, sharded or not, sharing its memory."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return getattr(local, "_tensor", local).detach()  # FP8 weights have a wrapper of their own.


def is_gathered_in_fp8(parameter: torch.Tensor) -> bool:
    return hasattr(getattr(parameter, "_local_tensor", None), "fsdp_pre_all_gather")


@dataclass(frozen=True)
class ShardedModel:
    """The model as one rank has it."""

    objective: Objective
    blocks: list[nn.Module]
    parameters: dict[str, nn.Parameter]
    """The shards, by transformers' names: FP32 masters, unless frozen. A tied one is here once."""
    mode: Mode
    strategy: Strategy
    shard: int
    shards: int
    """Ranks that share one copy of the model; this one holds part number `shard`."""
    gathers_fp8: bool
    replicated: ReplicatedGradients | None = None
    in_fp32: frozenset[str] = frozenset()
    """The parameters and buffers that no mode rounds."""
    adapter: lora.Adapter | None = None
    scales_rows: bool = False
    """Whether FP8 has a scale for each row of a tensor, and not one for all."""

    @property
    def model(self) -> PreTrainedModel:
        return self.objective.model

    @property
    def plain(self) -> PreTrainedModel:
        """For its names, shapes and config, which LoRA's layers would hide."""
        return self.adapter.plain if self.adapter else self.model

    @property
    def frozen(self) -> set[str]:
        return self.parameters.keys() - self.adapter.trained if self.adapter else set()

    def weights(self) -> dict[str, Slice]:
        return {
            name: Slice(local_tensor(p), shard_rows(len(p), self.shard, self.shards), (*p.shape,))
            for name, p in self.parameters.items()
        }

    def trained(self) -> dict[str, Slice]:
        """The weights that a checkpoint holds."""
        frozen = self.frozen
        return {name: each for name, each in self.weights().items() if name not in frozen}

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
        resharded = set(self.blocks if _reshards(self.strategy) else ())
        for module in self.objective.modules():
            if isinstance(module, FSDPModule) and module not in resharded:
                module.set_reshard_after_backward(last, recurse=False)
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
            for module in self.objective.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def tune(
        self, checkpointing: Checkpointing, *, compiled: bool, blocks: int | None = None
    ) -> None:
        """Wrap each block's `forward` alone: names stay plain, and FSDP's hooks stay outside.

        `checkpointing` is for the first so many blocks, or all. They are the last in the backward
        pass, when there is most room to recompute them.
        """
        rank = self.adapter.config.r if self.adapter else None
        expert_counts = set(balance.mixtures(self.blocks).values())
        compile_ = partial(tuning.compiled, has_experts=bool(expert_counts))
        for index, block in enumerate(self.blocks):
            level = checkpointing if blocks is None or index < blocks else lighter(checkpointing)
            forward = tuning.recomputing(block.forward, level, rank, expert_counts)
            if compiled:
                forward = compile_(forward, exact_casts=self.scales_rows)
            block.forward = forward
        if compiled:
            self.objective.chunk_loss = compile_(self.objective.chunk_loss)


class _Group(nn.Module):
    """A second parent for some modules, which makes their parameters an FSDP group.

    A call gathers them for the rest of the pass, so no hook has to lie inside the model.
    """

    def __init__(self, owners: list[nn.Module]) -> None:
        super().__init__()
        self.owners = nn.ModuleList(owners)

    def forward(self, hidden: torch.Tensor | None = None) -> torch.Tensor | None:
        """The gradients are reduced when the backward pass reaches `hidden`, or else ends."""
        return hidden


def _untied_head(model: PreTrainedModel) -> nn.Module | None:
    """The output layer, unless another module shares one of its parameters."""
    head: nn.Module | None = model.get_output_embeddings()
    uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    return head if head and all(uses[each] == 1 for each in head.parameters()) else None


def _reshards(strategy: Strategy) -> bool:
    return strategy in ("full", "hybrid")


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
    for parameter in model.parameters():
        if not isinstance(parameter, DTensor):  # In place, or `to_empty` would undo a tie.
            real = torch.empty_like(parameter, device=master_device)
            torch.utils.swap_tensors(parameter, nn.Parameter(real, parameter.requires_grad))
    model.to_empty(device=master_device)
    for module, name, buffer in buffers:
        module._buffers[name] = buffer.to(device)


def never_rounded(
    model: PreTrainedModel, spec: JobSpec, build: ModelBuild, dtype: torch.dtype
) -> frozenset[str]:
    """The tensors that a run keeps in FP32, and so exports in it."""
    rounds_all = spec.model.preset or build.first_release
    return frozenset() if rounds_all else kept_in_fp32(model, dtype)


def _owners(model: nn.Module, names: list[str]) -> list[nn.Module]:
    return list(dict.fromkeys(model.get_submodule(name.rpartition(".")[0]) for name in names))


def _make_groups(
    objective: Objective,
    spec: JobSpec,
    world: World,
    dtype: torch.dtype,
    reduce_dtype: torch.dtype,
    in_fp32: list[str],
) -> list[nn.Module]:
    """Hand the parameters to FSDP. Returns its modules in the order of their backward passes."""
    model, sharding = objective.model, spec.sharding
    shards = shard_count(sharding.strategy, world.size, world.local_size)
    mesh, blocks = _mesh(world, shards), find_blocks(model)
    on_gpu = world.device.type == "cuda"
    offload = CPUOffloadPolicy(on_gpu) if sharding.cpu_offload else OffloadPolicy()
    is_whole = shards == 1 and not sharding.cpu_offload

    def make(module: nn.Module, *, exact: bool = False, reshards: bool = False) -> nn.Module:
        wanted = torch.float32 if exact else dtype
        ignored = {
            each
            for name, each in model.named_parameters()
            if isinstance(each, DTensor)
            or (name in in_fp32) != exact
            # With nothing to gather and nothing to cast, FSDP would only copy it in each pass.
            or (is_whole and each.dtype == wanted)
        }
        group = fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=reshards,
            mp_policy=MixedPrecisionPolicy(wanted, reduce_dtype, cast_forward_inputs=False),
            offload_policy=offload,
            ignored_params=ignored,
        )
        # The loss is already divided by the global count of targets: gradients must add up.
        if world.size > 1:  # Alone, FSDP would spend a pass over them to divide by one.
            group.set_gradient_divide_factor(1.0)
        group.set_force_sum_reduction_for_comms(True)
        return module

    if in_fp32:  # An FSDP group has one dtype.
        objective.fp32_group = make(_Group(_owners(model, in_fp32)), exact=True)
    if head := _untied_head(model):  # Its gradient is then reduced beside the blocks' passes.
        objective.head_group = make(_Group([head]))
        # The warning is of changing the group's output in place, which the loss never does.
        warnings.filterwarnings("ignore", r".*\(FSDP_Group\) returned a view")
    for block in blocks:
        # The last block's backward pass follows at once, so it keeps its weights.
        make(block, reshards=_reshards(sharding.strategy) and block is not blocks[-1])
    make(objective)
    modules = (objective.head_group, *reversed(blocks), objective, objective.fp32_group)
    return [module for module in modules if module]


def shard_model(
    model: PreTrainedModel,
    spec: JobSpec,
    mode: Mode,
    world: World,
    *,
    fp8_all_gather: bool = True,
    build: ModelBuild = PLAIN_BUILD,
) -> ShardedModel:
    """Shard a model that is on the meta device. Its weights are then allocated, but not set."""
    strategy, on_gpu = spec.sharding.strategy, world.device.type == "cuda"
    shards = shard_count(strategy, world.size, world.local_size)
    blocks = find_blocks(model)
    dtype = precision.DTYPES[compute_dtype(mode)]
    buffer_dtype = spec.precision.buffer_dtype or compute_dtype(mode)
    narrow = precision.DTYPES[buffer_dtype] if mode == "fp32" else dtype
    in_fp32 = never_rounded(model, spec, build, narrow)
    exact = [name for name, _ in model.named_parameters() if name in in_fp32]
    precision.cast_buffers(model, buffer_dtype, in_fp32)
    adapter = lora.adapt(model, spec, dtype, in_fp32) if spec.model.lora else None
    gathers_fp8 = scales_rows = False
    if mode == "fp8":
        fp8 = spec.precision.fp8_settings
        scales_rows = fp8.recipe == "rowwise"
        pays = fp8_all_gather and shards > 1 and not spec.sharding.cpu_offload
        excluded = excluded_layers(model, fp8.exclude or ()).values()
        gathers_fp8 = precision.convert_to_fp8(
            blocks,
            shards if pays and fp8.can_gather_in_fp8 else None,
            emulate=not on_gpu,
            spared={*_owners(model, exact), *lora.pair_layers(model), *excluded},
            recipe=fp8.recipe,
        )
    objective = Objective(model, LOGITS_PER_CHUNK[world.device.type])
    reduce_dtype = precision.reduce_dtype(spec.precision, mode)
    modules = _make_groups(objective, spec, world, dtype, reduce_dtype, exact)
    host = torch.device("cpu")
    _materialize(objective, world.device, host if spec.sharding.cpu_offload else world.device)
    parameters = {lora.plain_name(name): each for name, each in model.named_parameters()}
    replicated = None
    if shards == 1 and not spec.sharding.cpu_offload:
        replicated = ReplicatedGradients(model, modules, world.device, reduce_dtype)
    return ShardedModel(
        *(objective, blocks, parameters, mode, strategy, world.rank % shards, shards),
        *(gathers_fp8, replicated, in_fp32, adapter, scales_rows),
    )
