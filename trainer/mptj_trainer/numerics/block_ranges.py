"""How large and how small the values are that pass between the blocks, forward and backward.

The hooks lie around a block, and so outside all that is compiled or recomputed.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

_SAMPLED_VALUES = 1024
_ACTIVATION, _GRADIENT, _UNDERFLOW = range(3)


@dataclass(frozen=True)
class Ranges:
    """The largest figures on any rank, for the first block's input and each block's output."""

    activations: list[float]
    """The largest magnitudes. NaN counts as infinite here and in `gradients`."""
    gradients: list[float]
    underflow: list[float]

    def first_broken_block(self) -> int | None:
        """Return the block that made values that are not finite from finite ones, if any."""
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
        """Each extreme value, after its kind and its place."""
        self._samples: dict[int, Tensor] = {}
        self._found = torch.zeros(3, len(blocks) + 1)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Measure one step, on all ranks. The reduction is queued behind the step, with no wait."""
        self._extremes, self._samples = [], {}
        with ExitStack() as hooks:
            for place, block in enumerate(self._blocks, 1):
                if place == 1 and self._with_input:
                    hooks.enter_context(block.register_forward_pre_hook(partial(self._see, 0)))
                hooks.enter_context(block.register_forward_hook(partial(self._see, place)))
            yield
        self._found = self._own_figures()
        self._extremes, self._samples = [], {}
        if dist.get_world_size() > 1:
            dist.all_reduce(self._found, dist.ReduceOp.MAX)

    def read(self) -> Ranges:
        """Wait for the device, and return the ranges of the last measured step."""
        return Ranges(*self._found.tolist())

    def _own_figures(self) -> Tensor:
        """Return this rank's figures, by kind and place, on the device."""
        found = torch.zeros(3, width := len(self._blocks) + 1, device=self._device)
        cells = [kind * width + place for kind, place, _ in self._extremes]
        cells += [_UNDERFLOW * width + place for place in self._samples]
        figures = []
        if self._extremes:
            peaks = torch.stack([extreme for _, _, extreme in self._extremes]).float().abs()
            figures.append(peaks.nan_to_num(math.inf, math.inf))
        if self._samples:
            sizes = torch.stack(list(self._samples.values())).float().abs()
            # Zeros are left out: they are what padding and a prompt's tokens rightly get.
            used = sizes > 0
            figures.append((used & (sizes < self._smallest)).sum(1) / used.sum(1).clamp(min=1))
        if figures:
            index = torch.tensor(cells, pin_memory=found.is_cuda)
            index = index.to(self._device, non_blocking=True)
            found.view(-1).scatter_reduce_(0, index, torch.cat(figures), "amax")
        return found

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
        """Note the extremes. Unlike `abs().max()`, `aminmax` reads once and takes no memory."""
        self._extremes += ((kind, place, extreme) for extreme in values.aminmax())


@cache
def _spread_over(count: int, device: torch.device) -> Tensor:
    """Return indices to sample, an odd stride apart so that they meet many channels."""
    return torch.arange(_SAMPLED_VALUES, device=device) * (count // _SAMPLED_VALUES | 1) % count
