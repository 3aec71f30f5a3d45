"""What hooks can tell of each row: its gradient at the first block, and each module's range."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mptj_trainer.model.lora import plain_name
from mptj_trainer.parallel.sharding import ShardedModel

_FAR_ABOVE = 10


def _first_tensor(values: Any) -> Tensor | None:
    values = values if isinstance(values, tuple | list) else [values]
    floats = (v for v in values if isinstance(v, Tensor) and v.is_floating_point() and v.numel())
    return next(floats, None)


def _norms(tensor: Tensor, rows: int, order: float) -> Tensor:
    """Return each row's norm. Where the rows don't come first, each gets the norm of the whole."""
    parts = rows if tensor.shape[:1] == (rows,) else 1
    flat = tensor.detach().reshape(parts, -1)
    norms: Tensor = torch.linalg.vector_norm(flat, order, dim=1, dtype=torch.float32)
    return norms.expand(rows)


class RowGradients:
    """Measures each row's gradient at the first block's input, where its backward pass ends.

    Unlike the weights' gradients, that gradient is one rank's work alone.
    """

    def __init__(self, blocks: list[nn.Module]) -> None:
        self._gradient_is_hooked, self._norms = False, torch.empty(0)
        for block in blocks[:2]:  # With LoRA, the first block's input may have no gradient.
            block.register_forward_pre_hook(self._hook_input, prepend=True, with_kwargs=True)

    def begin_pass(self, inputs: Tensor) -> Tensor:
        """Return a tensor of the rows' norms, which the backward pass fills in."""
        self._gradient_is_hooked = False
        self._norms = inputs.new_zeros(len(inputs), dtype=torch.float32)
        return self._norms

    def _hook_input(self, _block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        hidden = _first_tensor([*args, *kwargs.values()])
        if hidden is not None and hidden.requires_grad and not self._gradient_is_hooked:
            self._gradient_is_hooked = True
            hidden.register_hook(self._take)

    def _take(self, gradient: Tensor) -> None:
        self._norms.copy_(_norms(gradient, len(self._norms), 2))


@dataclass(frozen=True)
class Excess:
    """A module's output, or the gradient of that, which left its range."""

    module: str
    in_gradient: bool
    largest: float
    usual: float
    """The largest value of the median row."""


class ModuleRanges:
    """The largest value that each module gives in each row, and the same of its gradient."""

    def __init__(self, sharded: ShardedModel, *, compiled: bool) -> None:
        # A hook inside a compiled block would not run, or would have the block compiled again.
        inner = {module for block in sharded.blocks for module in [*block.modules()][1:]}
        self._decoder = sharded.decoder
        self._modules = [
            (plain_name(name), module)
            for name, module in sharded.model.named_modules()
            if name and not (compiled and module in inner)
        ]
        self._seen: list[tuple[int, int, int, Tensor]] = []
        """A module, a side, the first row of a pass, and the largest value in each of its rows."""
        self._first_row = self._rows = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(self._decoder.register_forward_pre_hook(self._begin_pass))
            for index, (_, module) in enumerate(self._modules):
                hooks.enter_context(module.register_forward_hook(partial(self._look, index)))
            yield

    def table(self, real_rows: int) -> Tensor:
        """Return the peak, the median row's peak and the turn of each output and gradient."""
        peaks = torch.zeros(len(self._modules), 2, self._first_row + self._rows)
        order = torch.full(peaks.shape[:2], math.inf)
        parts = [each[3] for each in self._seen]
        found = torch.cat(parts).cpu().nan_to_num(math.inf, math.inf).split([*map(len, parts)])
        for turn, (index, side, first, _) in reversed(list(enumerate(self._seen))):
            peaks[index, side, first : first + len(found[turn])].clamp_(min=found[turn])
            order[index, side] = turn
        if not real_rows:
            return torch.stack([peaks.amax(2), torch.full_like(order, math.nan), order], 2)
        return torch.stack([peaks.amax(2), peaks[..., :real_rows].median(2).values, order], 2)

    def first_excess(self, tables: Tensor) -> Excess | None:
        """Find in all ranks' tables the first value that is not finite, or else far above usual."""
        largest, usual = tables[..., 0].amax(0), tables[..., 1].nanmedian(0).values
        beyond = largest.isinf()
        if not beyond.any():
            beyond = (largest > _FAR_ABOVE * usual) & (usual > 0)
        if not beyond.any():
            return None
        side = 0 if beyond[:, 0].any() else 1
        index = int(tables[:, :, side, 2].amin(0).masked_fill(~beyond[:, side], math.inf).argmin())
        name, at = self._modules[index][0], (index, side)
        return Excess(name, bool(side), float(largest[at]), float(usual[at]))

    def _begin_pass(self, _decoder: nn.Module, args: tuple[Any, ...]) -> None:
        self._first_row, self._rows = self._first_row + self._rows, len(args[0].inputs)

    def _look(self, index: int, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if (tensor := _first_tensor(output)) is not None:
            self._note(index, 0, tensor)
            if tensor.requires_grad:
                tensor.register_hook(partial(self._note, index, 1))

    def _note(self, index: int, side: int, tensor: Tensor) -> None:
        self._seen.append((index, side, self._first_row, _norms(tensor, self._rows, math.inf)))
