"""Number formats: which mode a device can run, and putting a model into it."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from mptj_api.errors import BadInputError
from mptj_api.spec import Dtype, Fp8Recipe, Mode, PrecisionSpec
from mptj_trainer.model.fp8.layers import FP8_MULTIPLE, suits_fp8

DTYPES: dict[Dtype, torch.dtype] = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}
_ROTARY_NAMES = ("inv_freq", "rotary", "rope", "cos", "sin")


def mode_for(precision: PrecisionSpec, device: torch.device) -> Mode:
    """Return the spec's mode, or its fallback where the device lacks that. A CPU emulates FP8."""
    first_with_fp8 = (9, 4) if torch.version.hip else (8, 9)
    has_fp8 = device.type == "cpu" or torch.cuda.get_device_capability(device) >= first_with_fp8
    if mode := precision.mode_on(has_fp8=has_fp8):
        return mode
    raise BadInputError(
        f"{torch.cuda.get_device_name(device)} has no FP8. Use a pool that has, or set "
        "precision.fallback to bf16."
    )


def reduce_dtype(precision: PrecisionSpec, mode: Mode) -> torch.dtype:
    """Return the dtype of gradient sums. FP16 needs a loss scale, so a fallback uses FP32."""
    unscaled = precision.reduce_dtype == "fp16" and mode != "fp16"
    return torch.float32 if unscaled else DTYPES[precision.reduce_dtype]


def allow_tf32(allowed: bool) -> None:
    """Allow TF32 on GPUs only. The global switch would also change how CPUs multiply."""
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def cast_buffers(model: nn.Module, dtype: Dtype, in_fp32: Collection[str]) -> None:
    """Cast buffers, except rotary frequencies: in BF16, angles are radians off at position 4096."""
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            rotary = any(
                word in f"{type(module).__name__}.{name}".lower() for word in _ROTARY_NAMES
            )
            if buffer.is_floating_point() and not rotary and f"{prefix}.{name}" not in in_fp32:
                module._buffers[name] = buffer.to(DTYPES[dtype])


def convert_to_fp8(
    blocks: list[nn.Module],
    gather_over: int | None,
    *,
    emulate: bool,
    spared: Collection[nn.Module] = (),
    recipe: Fp8Recipe = "tensorwise",
    has_fp8_stacks: bool = False,
) -> bool:
    """Run the blocks' linear layers in FP8, and say if so many shards will gather them in FP8.

    Layers whose sizes FP8 kernels can't take stay in BF16, as do embeddings and the output layer.
    """
    # Importing torchao probes CUDA, which must not happen before the ranks are forked.
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear_utils import swap_linear_layers

    from mptj_trainer.model.fp8.linear import Fp8Linear

    def suits(layer: nn.Module) -> bool:
        return suits_fp8(layer) and layer not in spared

    rows = [m.get_parameter("weight").size(0) for b in blocks for m in b.modules() if suits(m)]
    if not (rows or has_fp8_stacks):
        raise BadInputError(
            f"FP8 needs linear layers whose sizes divide by {FP8_MULTIPLE}, and this model has "
            "none. Set precision.mode to bf16."
        )
    # torchao can't gather shards of unequal size, which some numbers of workers give.
    even = gather_over is not None and {count % gather_over for count in rows} == {0}
    config = replace(
        Float8LinearConfig.from_recipe_name(recipe),
        enable_fsdp_float8_all_gather=even,
        emulate=emulate,
        pad_inner_dim=True,
    )
    convert = partial(Fp8Linear.from_float, config=config)
    for block in blocks:
        swap_linear_layers(block, convert, module_filter_fn=lambda m, _: suits(m))
    return even


def refresh_fp8_scales(model: nn.Module) -> None:
    """Recompute the weights' FP8 scales in one reduction, rather than one for each layer."""
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    precompute_float8_dynamic_scale_for_fsdp(model)
