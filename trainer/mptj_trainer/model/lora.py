"""LoRA: PEFT's pairs of small matrices beside some layers, and all else frozen."""

import copy
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mptj_api.errors import BadInputError
from mptj_api.spec import JobSpec, LoraSpec
from mptj_trainer.model.source.empty import kept_in_fp32, parameters_on_meta
from mptj_trainer.model.source.parts import by_token, find_blocks

if TYPE_CHECKING:
    from peft import LoraConfig

_WRAPPING = re.compile(r"\.base_layer(?=\.)|(?<=\.lora_[AB])\.default(?=\.)")


@dataclass(frozen=True)
class Adapter:
    config: "LoraConfig"
    plain: PreTrainedModel
    """The model without LoRA, on the meta device."""
    pairs: frozenset[str]
    """The names of the small matrices: `<layer>.lora_A.weight` and `<layer>.lora_B.weight`."""
    trained: frozenset[str]
    """The names of the pairs and, if tokens were added, of the embedding and the head."""

    def merged(self, name: str, weight: Tensor, read: Callable[[str], Tensor]) -> Tensor:
        """Return a weight of the base, with its pair's product added if it has one."""
        layer, _, kind = name.rpartition(".")
        if kind != "weight" or f"{layer}.lora_A.weight" not in self.pairs:
            return weight
        down, up = (read(f"{layer}.lora_{side}.weight").float() for side in "AB")
        product = (up @ down).mul_(self.config.lora_alpha / self.config.r).to(weight.device)
        transposed = isinstance(self.plain.get_submodule(layer), Conv1D)
        return (product.T if transposed else product).add_(weight).to(weight.dtype).contiguous()


def plain_name(name: str) -> str:
    """Return a parameter's name as files have it, without what PEFT's wrappers add."""
    return _WRAPPING.sub("", name)


def adapted_layers(model: PreTrainedModel, lora: LoraSpec) -> dict[str, tuple[int, int]]:
    """Return the layers that get a pair, with the widths of their inputs and outputs."""
    in_blocks = {module for block in find_blocks(model) for module in block.modules()}
    # FP16 spares the most. Were it the mode's own list, a fallback could change what trains.
    exact = kept_in_fp32(model, torch.float16)
    layers = {
        name: (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (*layer.weight.shape[::-1],)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer in in_blocks
        if f"{name}.weight" not in exact
        and "router" not in f"{name} {type(layer).__name__}".lower()
    }
    if not layers:
        raise BadInputError(f"{type(model).__name__} has no linear layers for model.lora to adapt.")
    found = {
        target: [name for name in layers if f".{name}".endswith(f".{target}")]
        for target in lora.targets or ()
    }
    if unknown := [target for target, names in found.items() if not names]:
        raise BadInputError(
            f"model.lora.targets has {unknown[0]}, and no linear layer in this model's blocks is "
            f"called that. Choose from {', '.join(_last_words(layers))}, or leave it out for all."
        )
    chosen = {name for names in found.values() for name in names} or layers
    return {name: (sizes[0], sizes[1]) for name, sizes in layers.items() if name in chosen}


def adapt(
    model: PreTrainedModel, spec: JobSpec, dtype: torch.dtype, in_fp32: Collection[str]
) -> Adapter:
    """Change a model that is on the meta device. What is frozen gets the compute dtype."""
    # PEFT imports torchao, which must not happen before the ranks are forked.
    from peft import LoraConfig, inject_adapter_in_model

    assert spec.model.lora is not None
    lora, plain = spec.model.lora, copy.deepcopy(model)
    layers = adapted_layers(model, lora)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.effective_alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=_target_modules(model, layers),
        fan_in_fan_out=all(isinstance(model.get_submodule(name), Conv1D) for name in layers),
    )
    try:
        with parameters_on_meta():
            inject_adapter_in_model(copy.deepcopy(config), model)
    except ValueError as error:
        raise BadInputError(f"{str(error)[:400]} Name other model.lora.targets.") from error
    pairs = frozenset(f"{name}.lora_{side}.weight" for name in layers for side in "AB")
    trained = pairs | (by_token(plain) if spec.model.add_tokens else set())
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(plain_name(name) in trained)
        if not parameter.requires_grad and name not in in_fp32:
            parameter.data = parameter.data.to(dtype)
    return Adapter(config, plain, pairs, trained)


def pair_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for name, layer in model.named_modules() if re.search(r"\.lora_[AB]\.", name)]


def _last_words(names: Collection[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def _target_modules(model: PreTrainedModel, layers: Collection[str]) -> list[str]:
    """Return short names, as servers expect, unless PEFT would match more layers with them."""
    short = _last_words(layers)
    meant = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in short}
    has_stacks = any(parameter.dim() > 2 for parameter in model.parameters())
    return short if meant == {*layers} and not has_stacks else list(layers)
