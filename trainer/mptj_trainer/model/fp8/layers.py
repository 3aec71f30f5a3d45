"""Which of a model's linear layers run in FP8, by the names that its files give them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from mptj_api.errors import BadInputError
from mptj_trainer.model.lora import plain_name
from mptj_trainer.model.source.parts import find_blocks

FP8_MULTIPLE = 16


def suits_fp8(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not any(n % FP8_MULTIPLE for n in layer.weight.shape)


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Those that LoRA has wrapped keep their names, and its pairs are left out."""
    return {
        plain_name(f"{name}.").removesuffix("."): layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and ".lora_" not in name
    }


def excluded_layers(model: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Linear]:
    """The layers that would run in FP8, but for `precision.fp8.exclude`."""
    layers = linear_layers(model)
    in_blocks = {module for block in find_blocks(model) for module in block.modules()}
    able = [name for name, layer in layers.items() if layer in in_blocks and suits_fp8(layer)]
    if not able:
        return {}
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in layers):
            kinds = sorted({f"*.{name.rpartition('.')[2]}" for name in able})
            raise BadInputError(
                f"precision.fp8.exclude has {pattern}, which matches no linear layer of this "
                f"model. Use a name such as {able[-1]}, or a pattern: {', '.join(kinds)}."
            )
    excluded = [name for name in able if any(_matches(name, pattern) for pattern in patterns)]
    if excluded == able:
        raise BadInputError(
            "precision.fp8.exclude leaves no layer in FP8. Exclude fewer, or set precision.mode to "
            "bf16."
        )
    return {name: layers[name] for name in excluded}


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}", f"*.{pattern}")
