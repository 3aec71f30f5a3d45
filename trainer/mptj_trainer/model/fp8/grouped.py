"""The product of tokens and their experts' matrices, in FP8.

The forward product and the tokens' gradient use torch's grouped FP8 kernel, with a scale for each
token and for each column of a result. The matrices' gradient is taken in BF16: its sum runs over
an expert's tokens, and in FP8 their number would have to be a positive multiple of 16.
"""

from typing import Any

import torch
from torch import Tensor
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import get_hash_for_files

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max
_LEAST_SCALE = 2.0**-100
"""The scale of a row of zeros."""


def can_multiply_on(device: torch.device) -> bool:
    """Whether a device has the kernel, or emulates the kernel as a CPU does.

    torch also accepts Blackwell, but has only Hopper's code for it, which traps there.
    """
    if device.type == "cpu":
        return True
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


def allow_caching() -> None:
    """Let AOTAutograd cache graphs that call `grouped_product`, until this file changes.

    The setting is part of every graph's key, so only a model that has such graphs should call this.
    """
    name = f"{grouped_product.__module__}.{grouped_product.__name__}"
    inductor_config.unsafe_marked_cacheable_functions[name] = get_hash_for_files((__file__,)).hex()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def grouped_product(tokens: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Return `F.linear` of each expert's tokens and that expert's matrix in `stack`.

    `tokens` are sorted by expert, and `ends` says where each expert's tokens end. An expert may
    have any number of tokens, or none.
    """
    output: Tensor = _Product.apply(tokens, stack, ends)  # type: ignore[no-untyped-call]
    return output


class _Product(torch.autograd.Function):
    """Has a separate `setup_context`, which `torch.func.vjp` needs."""

    @staticmethod
    def forward(tokens: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
        return _multiply(tokens, stack, ends)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, stack, ends), gradient = ctx.saved_tensors, gradients[0].contiguous()
        of_tokens = _multiply(gradient, stack.mT, ends) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return of_tokens, None, None
        if stack.is_contiguous():  # The gradient gets the layout of the parameter, with no copy.
            return of_tokens, torch._grouped_mm(gradient.mT, tokens, ends), None
        return of_tokens, torch._grouped_mm(tokens.mT, gradient, ends).mT, None


def _multiply(tokens: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    (left, left_scales), (right, right_scales) = _to_fp8(tokens), _to_fp8(stack)
    if tokens.device.type == "cpu":
        return torch._grouped_mm(
            _to_bf16(left, left_scales), _to_bf16(right, right_scales).mT, ends
        )
    # Fast accumulation is what torchao's experts train with.
    return torch._scaled_grouped_mm(
        left, right.mT, left_scales, right_scales, ends, use_fast_accum=True
    )


def _to_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return contiguous rows in FP8, and each row's scale in FP32.

    Scales are powers of two, so BF16 divides by them exactly, and no copy in FP32 is needed.
    """
    peaks = torch.linalg.vector_norm(values, torch.inf, dim=-1).float()
    scales = (peaks / _LARGEST).clamp(min=_LEAST_SCALE).log2().ceil().exp2().contiguous()
    scaled = values / scales.to(values.dtype).unsqueeze(-1)
    return scaled.to(_FP8, memory_format=torch.contiguous_format), scales


def _to_bf16(values: Tensor, scales: Tensor) -> Tensor:
    """Return exactly the numbers that FP8 rows and their scales stand for."""
    return values.bfloat16() * scales.bfloat16().unsqueeze(-1)
