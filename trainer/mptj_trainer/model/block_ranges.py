"""How large and how small the values are that pass between the blocks, forward and backward.

The hooks lie around a block, and so outside all that is compiled or recomputed.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

_SAMPLED_VALUES = 1024
_ACTIVATION, _GRADIENT, _UNDERFLOW = range(3)


@dataclass(frozen=True)
class Ranges:
    """The most on any rank: of the first block's input, and then of each block's output."""

    activations: list[float]
    """Infinite for NaN too, like `gradients`."""
    gradients: list[float]
    underflow: list[float]

    def first_broken_block(self) -> int | None:
        """The one that was given finite values, and made others of them."""
        forward, backward = (
            [place for place, peak in enumerate(peaks) if math.isinf(peak)]
            for peaks in (self.activations, self.gradients)
        )
        block = forward[0] - 1 if forward else max(backward, default=-1)
        return block if 0 <= block < len(self.activations) - 1 else None


class BlockRanges:
    def __init__(
        self, blocks: list[nn.Module], dtype: torch.dtype, device: torch.device, *, with_input: bool
    ) -> None:
        """Only `Ranges.first_broken_block` needs the first block's input."""
        self._blocks, self._device, self._with_input = blocks, device, with_input
        self._smallest = torch.finfo(dtype).smallest_normal
        self._extremes: list[tuple[int, int, Tensor]] = []
        """Each with its kind and its place."""
        self._samples: dict[int, Tensor] = {}

    @contextmanager
    def measuring(self) -> Iterator[None]:
        self._extremes, self._samples = [], {}
        with ExitStack() as hooks:
            for place, block in enumerate(self._blocks, 1):
                if place == 1 and self._with_input:
                    hooks.enter_context(block.register_forward_pre_hook(partial(self._see, 0)))
                hooks.enter_context(block.register_forward_hook(partial(self._see, place)))
            yield

    def read(self) -> Ranges:
        """Waits for the device, and for all ranks."""
        found = np.zeros((3, len(self._blocks) + 1), dtype=np.float32)
        if self._extremes:
            kinds, places, extremes = zip(*self._extremes, strict=True)
            peaks = np.abs(_on_host(torch.stack(extremes)))
            np.maximum.at(found, (kinds, places), np.where(np.isnan(peaks), np.inf, peaks))
        if self._samples:
            sizes = np.abs(_on_host(torch.stack(list(self._samples.values()))))
            # Zeros are left out: they are what padding and a prompt's tokens rightly get.
            used = sizes > 0
            small = used & (sizes < self._smallest)
            found[_UNDERFLOW, list(self._samples)] = small.sum(1) / np.maximum(used.sum(1), 1)
        self._extremes, self._samples = [], {}
        largest = torch.from_numpy(found)
        if dist.get_world_size() > 1:
            dist.all_reduce(largest := largest.to(self._device), dist.ReduceOp.MAX)
        return Ranges(*largest.tolist())

    def _see(self, place: int, _block: nn.Module, *passed: Any) -> None:
        """`passed` ends in the arguments before a block, and in its result after it."""
        values = passed[-1]
        hidden = next(iter(values), None) if isinstance(values, tuple | list) else values
        if isinstance(hidden, Tensor):
            self._note(_ACTIVATION, place, hidden.detach())
            if hidden.requires_grad:
                hidden.register_hook(partial(self._see_gradient, place))

    def _see_gradient(self, place: int, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        self._note(_GRADIENT, place, gradient)
        if place and place not in self._samples:
            self._samples[place] = gradient.take(_spread_over(gradient.numel(), gradient.device))

    def _note(self, kind: int, place: int, values: Tensor) -> None:
        """Unlike `abs().max()`, this reads the values once and takes no memory."""
        self._extremes += ((kind, place, extreme) for extreme in values.aminmax())


@cache
def _spread_over(count: int, device: torch.device) -> Tensor:
    """An odd step, so as not to meet the same few channels again and again."""
    return torch.arange(_SAMPLED_VALUES, device=device) * (count // _SAMPLED_VALUES | 1) % count


def _on_host(values: Tensor) -> np.ndarray:
    return values.cpu().float().numpy()
