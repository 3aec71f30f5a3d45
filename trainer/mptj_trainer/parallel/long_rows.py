"""What very long rows need: MLPs in tiles, blocks' inputs in host memory, and signs of progress."""

import gc
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mptj_api.sizing.footprint import MLP_TILES
from mptj_trainer.parallel.overrides import override_forward
from mptj_trainer.parallel.tuning import Forward

_PIECE_BYTES = 2**25
"""torch rounds pinned memory up to a power of two, so one large buffer could waste half."""


def report_each_block(blocks: Iterable[nn.Module], tick: Callable[[], None]) -> None:
    """Report work at each block, forward and backward, as a whole pass would look like a hang."""

    def before(_block: nn.Module, args: tuple[Any, ...]) -> None:
        tick()
        if args and isinstance(args[0], Tensor) and args[0].requires_grad:
            args[0].register_hook(lambda _: tick())

    for block in blocks:
        block.register_forward_pre_hook(before)


def tile(mlp: nn.Module) -> None:
    """Have an MLP hold the inner values of only some of its tokens at a time."""
    override_forward(mlp, _in_tiles)


def _in_tiles(mlp: nn.Module, forward: Forward, hidden: Tensor) -> Tensor:
    def of_tile(tokens: Tensor) -> Any:
        return forward(mlp, tokens)

    tiles = hidden.chunk(MLP_TILES, 1)
    return torch.cat([checkpoint(of_tile, each, use_reentrant=False) for each in tiles], 1)


class InputOnHost:
    """A recomputed block's `forward`, whose input waits in host memory for the backward pass.

    The copies are queued on the computing stream, so the host never waits, and each pass can use
    the same buffers. At lengths that need this, attention takes many times as long as they do.
    """

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._pieces: list[Tensor] = []
        self._seen: set[tuple[torch.Size, bool]] = set()

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        address, shape = hidden.data_ptr(), hidden.shape  # The hooks must not hold the tensor.

        def pack(saved: Tensor) -> Any:
            if type(saved) is not Tensor or (saved.data_ptr(), saved.shape) != (address, shape):
                return saved.detach()
            for on_device, on_host in self._beside_host(saved.detach().contiguous()):
                on_host.copy_(on_device, non_blocking=True)
            return saved.new_empty(0), shape

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            output = self._forward(hidden, *args, **kwargs)
        if (kind := (shape, torch.is_grad_enabled())) not in self._seen:
            self._seen.add(kind)
            gc.collect()  # Compiling leaves the input in reference cycles.
        return output

    def _unpack(self, packed: Tensor | tuple[Tensor, torch.Size]) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        like, shape = packed
        hidden = like.new_empty(shape)
        for on_device, on_host in self._beside_host(hidden):
            on_device.copy_(on_host, non_blocking=True)
        return hidden

    def _beside_host(self, hidden: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each piece of a tensor's bytes, with its place in host memory."""
        parts = hidden.view(-1).view(torch.uint8).split(_PIECE_BYTES)
        while len(self._pieces) < len(parts):
            piece = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=hidden.is_cuda)
            self._pieces.append(piece)
        return [(part, room[: len(part)]) for part, room in zip(parts, self._pieces, strict=False)]
