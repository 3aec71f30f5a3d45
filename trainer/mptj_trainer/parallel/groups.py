"""FSDP's groups: which parameters are gathered together, in which dtype, and among which ranks."""

import warnings
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel

from mptj_api.spec import JobSpec, Strategy, compute_dtype
from mptj_trainer.model import balance, lora, precision
from mptj_trainer.model.conversion import Converted
from mptj_trainer.model.decoder import Decoder
from mptj_trainer.model.source.parts import find_blocks, owners_of, shared_by_blocks
from mptj_trainer.parallel import experts
from mptj_trainer.parallel.mesh import Mesh
from mptj_trainer.ranks.exchanges import EXCHANGES


class _Group(nn.Module):
    """A second parent for some modules, which makes their parameters an FSDP group.

    A call gathers the parameters for the rest of the pass, so no hook has to lie inside the model.
    """

    def __init__(self, owners: list[nn.Module]) -> None:
        super().__init__()
        self.owners = nn.ModuleList(owners)

    def forward(self, hidden: torch.Tensor | None = None) -> torch.Tensor | None:
        """Pass `hidden` on. Gradients are reduced when the backward pass reaches it, or ends."""
        return hidden


def make_groups(
    decoder: Decoder, converted: Converted, spec: JobSpec, mesh: Mesh, device_mesh: DeviceMesh
) -> list[nn.Module]:
    """Hand the parameters to FSDP, and return its modules in the order of their backward passes."""
    model, sharding, in_fp32 = decoder.model, spec.sharding, converted.fp32_parameters
    dtype = precision.DTYPES[compute_dtype(converted.mode)]
    reduce_dtype = precision.reduce_dtype(spec.precision, converted.mode)
    blocks = find_blocks(model)
    placement = _spread_experts(blocks, mesh) if mesh.layout.expert > 1 else None
    on_gpu = mesh.world.device.type == "cuda"
    offload = CPUOffloadPolicy(on_gpu) if sharding.cpu_offload else OffloadPolicy()
    is_whole = mesh.layout.shards == 1 and not sharding.cpu_offload
    shared = shared_by_blocks(model)

    def make(module: nn.Module, *, exact: bool = False, reshards: bool = False) -> nn.Module:
        wanted = torch.float32 if exact else dtype
        ignored = {
            each
            for name, each in model.named_parameters()
            if isinstance(each, DTensor)
            or (lora.plain_name(name) in in_fp32) != exact
            or (name in shared and module in blocks)
            # With nothing to gather and nothing to cast, FSDP would only copy it in each pass.
            or (is_whole and each.dtype == wanted)
        }
        group = fully_shard(
            module,
            mesh=device_mesh,
            reshard_after_forward=reshards,
            shard_placement_fn=placement,
            mp_policy=MixedPrecisionPolicy(wanted, reduce_dtype, cast_forward_inputs=False),
            offload_policy=offload,
            ignored_params=ignored,
        )
        # The loss already has the global batch's divisor, so gradients must add up.
        if mesh.layout.ranks > 1:  # Alone, FSDP would spend a pass over them to divide by one.
            group.set_gradient_divide_factor(1.0)
        group.set_force_sum_reduction_for_comms(True)
        return module

    if in_fp32:  # An FSDP group has one dtype.
        exact = {
            each for name, each in model.named_parameters() if lora.plain_name(name) in in_fp32
        }
        names = [n for n, each in model.named_parameters(remove_duplicate=False) if each in exact]
        decoder.fp32_group = make(_Group(owners_of(model, names)), exact=True)
    if head := _untied_head(model):  # Its gradient is then reduced beside the blocks' passes.
        decoder.head_group = make(_Group([head]))
        # The warning is of changing the group's output in place, which the loss never does.
        warnings.filterwarnings("ignore", r".*\(FSDP_Group\) returned a view")
    for block in blocks:
        # The last block's backward pass follows at once, so it keeps its weights.
        make(block, reshards=reshards_blocks(sharding.strategy) and block is not blocks[-1])
    for block, following in pairwise(blocks if placement else ()):
        # The host waits in each block, and so would ask for the next block's weights too late.
        cast(FSDPModule, block).set_modules_to_forward_prefetch([cast(FSDPModule, following)])
    if shared:  # The root's group holds them, and FSDP does not look for them inside the blocks.
        decoder.add_module("shared", _Group(owners_of(model, shared)))
    make(decoder)
    modules = (decoder.head_group, *reversed(blocks), decoder, decoder.fp32_group)
    return [module for module in modules if module]


def _spread_experts(blocks: list[nn.Module], mesh: Mesh) -> Callable[[nn.Parameter], Any]:
    """Give each rank its pool's experts, and return what tells FSDP to gather them in the pool."""
    expert_mesh, modules = mesh.make_expert_mesh(), balance.stacked_experts(blocks)
    EXCHANGES.experts = mesh.make_neighbours(mesh.layout.expert)
    for module in modules:
        experts.spread(module, mesh.layout)
    if mesh.layout.replicas == 1:
        pool = _fsdp_common.FSDPMeshInfo(expert_mesh["pool"], shard_mesh_dim=0)
    else:
        pools = expert_mesh["replicate", "pool"]
        pool = _fsdp_common.HSDPMeshInfo(pools, shard_mesh_dim=1, replicate_mesh_dim=0)
    in_pool = _fsdp_common.ShardPlacementResult(Shard(0), pool)
    return {stack: in_pool for module in modules for stack in module.parameters()}.get


def _untied_head(model: PreTrainedModel) -> nn.Module | None:
    """Return the output layer, unless another module shares one of its parameters."""
    head: nn.Module | None = model.get_output_embeddings()
    uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    return head if head and all(uses[each] == 1 for each in head.parameters()) else None


def reshards_blocks(strategy: Strategy) -> bool:
    return strategy in ("full", "hybrid")
