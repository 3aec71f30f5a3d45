"""Stacked experts in FP8, as one more implementation of transformers' interface for experts."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from mptj_trainer.model.fp8.grouped import allow_caching, grouped_product
from mptj_trainer.model.fp8.layers import Stack, stack_names

_IMPLEMENTATION = "mptj_fp8"


def convert_experts(stacks: Collection[Stack]) -> None:
    """Make `stacks` multiply in FP8. Their modules' other stacks stay in BF16."""
    ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)
    allow_caching()
    for module in dict.fromkeys(stack.module for stack in stacks):
        attributes = vars(module)
        # Plain flags, by which the compiler and expert parallelism tell modules apart.
        flags = (Stack(module, name) in stacks for name in stack_names(module))
        attributes["up_in_fp8"], attributes["down_in_fp8"] = flags
        attributes["config"] = copy.deepcopy(attributes["config"])
        attributes["config"]._experts_implementation = _IMPLEMENTATION


def has_fp8_experts(blocks: list[nn.Module]) -> bool:
    return bool(_configs(blocks))


@contextmanager
def own_experts(blocks: list[nn.Module]) -> Iterator[None]:
    """Run the experts by transformers' own code for a while, in BF16."""
    configs = _configs(blocks)
    for config in configs:
        config._experts_implementation = "grouped_mm"
    try:
        yield
    finally:
        for config in configs:
            config._experts_implementation = _IMPLEMENTATION


def _configs(blocks: list[nn.Module]) -> list[Any]:
    """Return the configs of the converted modules. A shallow copy of a module shares its config."""
    modules = (module for block in blocks for module in block.modules())
    return [module.config for module in modules if hasattr(module, "up_in_fp8")]


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Return the weighted sum of each token's experts."""
    experts, order = top_k_index.flatten().sort()
    numbers = torch.arange(module.num_experts, device=experts.device, dtype=experts.dtype)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)

    def project(rows: Tensor, name: str, *, in_fp8: bool) -> Tensor:
        stack = getattr(module, name)
        rows, stack = rows.to(stack.dtype), stack.mT if module.is_transposed else stack
        output: Tensor = (
            grouped_product(rows, stack, ends)
            if in_fp8
            else torch._grouped_mm(rows, stack.mT, ends)
        )
        return output + getattr(module, f"{name}_bias")[experts] if module.has_bias else output

    up, down = stack_names(module)
    rows = project(hidden_states[order // top_k_index.size(-1)], up, in_fp8=module.up_in_fp8)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = project(rows, down, in_fp8=module.down_in_fp8)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, experts)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(*top_k_index.shape, -1)
    return (rows * top_k_weights.to(rows.dtype).unsqueeze(-1)).sum(1).to(hidden_states.dtype)
