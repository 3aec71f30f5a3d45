"""Converting a model that has no weights yet to a run's precision: casts, then LoRA, then FP8."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from mptj_api.spec import JobSpec, Mode, compute_dtype
from mptj_trainer.model import lora, precision
from mptj_trainer.model.fp8.experts import convert_experts
from mptj_trainer.model.fp8.grouped import can_multiply_on
from mptj_trainer.model.fp8.layers import FP8_MULTIPLE, Stack, excluded_layers, wanted_stacks
from mptj_trainer.model.source.build import ModelBuild
from mptj_trainer.model.source.empty import kept_in_fp32
from mptj_trainer.model.source.parts import find_blocks, owners_of, shared_by_blocks


@dataclass(frozen=True)
class Converted:
    """A model that is ready to be sharded."""

    model: PreTrainedModel
    mode: Mode
    in_fp32: frozenset[str]
    """The parameters and buffers that no mode rounds."""
    fp32_parameters: list[str]
    """The parameters among `in_fp32`, in the model's order."""
    adapter: lora.Adapter | None
    gathers_fp8: bool


def convert(
    model: PreTrainedModel,
    spec: JobSpec,
    *,
    mode: Mode,
    build: ModelBuild,
    device: torch.device,
    gather_fp8_over: int | None,
    fp8_experts: bool,
    note: Callable[[str], None],
) -> Converted:
    """Change a model in place. `gather_fp8_over` is the number of shards that may gather in FP8.

    Without `fp8_experts`, stacked experts stay in BF16. `note` tells the user a line.
    """
    dtype = precision.DTYPES[compute_dtype(mode)]
    buffer_dtype = spec.precision.buffer_dtype or compute_dtype(mode)
    narrowest = precision.DTYPES[buffer_dtype] if mode == "fp32" else dtype
    in_fp32 = never_rounded(model, spec, build, narrowest)
    fp32_parameters = [name for name, _ in model.named_parameters() if name in in_fp32]
    precision.cast_buffers(model, buffer_dtype, in_fp32)
    adapter = lora.adapt(model, spec, dtype, in_fp32, build) if spec.model.lora else None
    gathers_fp8 = False
    if mode == "fp8":
        fp8 = spec.precision.fp8_settings
        excluded = excluded_layers(model, fp8.exclude or ()).values()
        unwrapped = fp32_parameters + shared_by_blocks(model)  # FP8's wrapper would undo a tie.
        wanted = wanted_stacks(model, fp8.exclude or ())
        stacks = [stack for name, stack in wanted.items() if name not in in_fp32]
        gathers_fp8 = precision.convert_to_fp8(
            find_blocks(model),
            gather_fp8_over if fp8.can_gather_in_fp8 else None,
            emulate=device.type != "cuda",
            spared={*owners_of(model, unwrapped), *lora.pair_layers(model), *excluded},
            recipe=fp8.recipe,
            has_fp8_stacks=any(stack.suits_fp8 for stack in stacks),
        )
        if stacks and fp8_experts:
            _convert_stacks(stacks, device, note)
    return Converted(model, mode, in_fp32, fp32_parameters, adapter, gathers_fp8)


def _convert_stacks(stacks: list[Stack], device: torch.device, note: Callable[[str], None]) -> None:
    """Run in FP8 the stacks that the kernel can take, and say why any others stay in BF16."""
    if not can_multiply_on(device):
        card = torch.cuda.get_device_name(device)
        note(f"The experts stay in BF16, since torch has no grouped FP8 product for {card}.")
        return
    if odd := sorted({stack.name for stack in stacks if not stack.suits_fp8}):
        names = " and ".join(odd)
        note(f"The experts keep {names} in BF16: FP8 needs sizes that divide by {FP8_MULTIPLE}.")
    if able := {stack for stack in stacks if stack.suits_fp8}:
        convert_experts(able)


def never_rounded(
    model: PreTrainedModel, spec: JobSpec, build: ModelBuild, dtype: torch.dtype
) -> frozenset[str]:
    """Return the names of the tensors that a run keeps, and exports, in FP32."""
    rounds_all = spec.model.preset or build.rules == 1
    return frozenset() if rounds_all else kept_in_fp32(model, dtype)
