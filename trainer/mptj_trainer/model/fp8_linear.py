"""A linear layer in FP8 that shows a little of its work, and can give way to BF16.

This imports torchao, which probes CUDA: import it only once the ranks are forked.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.float8.float8_linear import Float8Linear

_GOLDEN_RATIO = 0.618
"""Steps of this share of a pass spread evenly over its rows, and over the positions in them."""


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
        output: Tensor = super().forward(input)
        tokens = input.numel() // self.in_features
        if self.sample is not None and self.training and tokens:
            counts = torch.arange(1, len(self.sample[0]) + 1, device=input.device)
            chosen = counts * (int(_GOLDEN_RATIO * tokens) | 1) % tokens
            for kept, values in zip(self.sample, (input, output), strict=True):
                kept.copy_(values.detach().reshape(tokens, -1).index_select(0, chosen))
        return output
