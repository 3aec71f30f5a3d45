"""Which of a model's linear layers and stacks of experts run in FP8, by their names."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from mptj_api.errors import BadInputError
from mptj_trainer.model.balance import stacked_experts
from mptj_trainer.model.lora import plain_name
from mptj_trainer.model.source.parts import find_blocks

FP8_MULTIPLE = 16


@dataclass(frozen=True)
class Stack:
    """A parameter that holds one matrix for each expert."""

    module: nn.Module
    name: str

    @property
    def suits_fp8(self) -> bool:
        return not any(n % FP8_MULTIPLE for n in self.module.get_parameter(self.name).shape[1:])


def suits_fp8(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not any(n % FP8_MULTIPLE for n in layer.weight.shape)


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Those that LoRA has wrapped keep their names, and its pairs are left out."""
    return {
        plain_name(f"{name}.").removesuffix("."): layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and ".lora_" not in name
    }


def stack_names(module: nn.Module) -> tuple[str, str]:
    """Return the names of the two stacks in a module of stacked experts, in their order of use."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def expert_stacks(model: nn.Module) -> dict[str, Stack]:
    """Return the stacks of the experts that run by transformers' interface."""
    modules = set(stacked_experts(find_blocks(model)))
    return {
        plain_name(f"{prefix}.{name}"): Stack(module, name)
        for prefix, module in model.named_modules()
        if module in modules
        for name in stack_names(module)
    }


def wanted_stacks(model: nn.Module, patterns: Sequence[str]) -> dict[str, Stack]:
    """Return the stacks that `precision.fp8.exclude` names neither alone nor by their module."""
    return {
        name: stack
        for name, stack in expert_stacks(model).items()
        if not any(_matches_stack(name, pattern) for pattern in patterns)
    }


def excluded_layers(model: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Linear]:
    """The linear layers that would run in FP8, but for `precision.fp8.exclude`."""
    layers, stacks = linear_layers(model), expert_stacks(model)
    in_blocks = {module for block in find_blocks(model) for module in block.modules()}
    able = [name for name, layer in layers.items() if layer in in_blocks and suits_fp8(layer)]
    able_stacks = [name for name, stack in stacks.items() if stack.suits_fp8]
    if not (examples := able + able_stacks):
        return {}
    for pattern in patterns:
        names_stack = any(_matches_stack(name, pattern) for name in stacks)
        if not (names_stack or any(_matches(name, pattern) for name in layers)):
            kinds = sorted({f"*.{name.rpartition('.')[2]}" for name in examples})
            raise BadInputError(
                f"precision.fp8.exclude has {pattern}, which matches no linear layer of this "
                f"model. Use a name such as {examples[-1]}, or a pattern: {', '.join(kinds)}."
            )
    excluded = [name for name in able if any(_matches(name, pattern) for pattern in patterns)]
    if excluded == able and not wanted_stacks(model, patterns).keys() & able_stacks:
        raise BadInputError(
            "precision.fp8.exclude leaves no layer in FP8. Exclude fewer, or set precision.mode to "
            "bf16."
        )
    return {name: layers[name] for name in excluded}


def _matches_stack(name: str, pattern: str) -> bool:
    return _matches(name, pattern) or _matches(name.rpartition(".")[0], pattern)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}", f"*.{pattern}")
