"""A linear layer in FP8 that shows a little of its work, and can give way to BF16.

This imports torchao, which probes CUDA: import it only once the ranks are forked.
"""

import torch
import torch.nn.functional as F
import torchao
from torch import Tensor
from torch._inductor import config as inductor_config
from torchao.float8.config import CastConfig, Float8GemmConfig, Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args
from torchao.float8.float8_training_tensor import LinearMMConfig, ScaledMMConfig

_GOLDEN_RATIO = 0.618
"""Steps of this share of a pass spread evenly over its rows, and over the positions in them."""


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _product(
    input: Tensor, weight: Tensor, mm: LinearMMConfig, config: Float8LinearConfig
) -> Tensor:
    """torchao's FP8 product, under a name. AOTAutograd caches no graph that calls it directly."""
    output: Tensor = matmul_with_hp_or_float8_args.apply(input, weight, mm, config)
    return output


# What these calls do depends only on their arguments and on torchao's version.
_CALLS = (
    _product,
    CastConfig,
    Float8GemmConfig,
    Float8LinearConfig,
    LinearMMConfig,
    ScaledMMConfig,
)
inductor_config.unsafe_marked_cacheable_functions.update(
    {f"{call.__module__}.{call.__name__}": torchao.__version__ for call in _CALLS}
)


class Fp8Linear(Float8Linear):  # type: ignore[misc]
    in_bf16 = False
    """It needs weights that are gathered in BF16. A change compiles the block again."""
    sample: tuple[Tensor, Tensor] | None = None
    """Where to leave the inputs and the outputs of a few tokens.

    Every pass does, since a hook would give logged steps another graph, with other rounding.
    """

    def forward(self, input: Tensor) -> Tensor:
        if self.in_bf16:
            return F.linear(input, self.weight, self.bias)
        output = self._in_fp8(input)
        tokens = input.numel() // self.in_features
        if self.sample is not None and self.training and tokens:
            counts = torch.arange(1, len(self.sample[0]) + 1, device=input.device)
            chosen = counts * (int(_GOLDEN_RATIO * tokens) | 1) % tokens
            for kept, values in zip(self.sample, (input, output), strict=True):
                kept.copy_(values.detach().reshape(tokens, -1).index_select(0, chosen))
        return output

    def _in_fp8(self, input: Tensor) -> Tensor:
        output: Tensor = _product(input, self.weight.t(), self.linear_mm_config, self.config)
        return output if self.bias is None else output + self.bias.to(output.dtype)
