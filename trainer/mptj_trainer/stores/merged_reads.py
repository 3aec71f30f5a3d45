"""Reading many tensors with few requests, and in bounded memory whatever their size."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import torch

from mptj_trainer.stores.tensor_files import READERS, Slice, TensorFile

READ_BYTES = 32 * 2**20
_GAP_BYTES = 2**20
"""Reading through so much takes less time than another request does."""


@dataclass(frozen=True)
class TensorRange:
    """Some consecutive values of the tensor `key` in a file, and the slice that they fill."""

    file: TensorFile
    key: str
    values: range
    target: Slice
    offset: int = 0
    """Where the file's tensor begins in the model's, if it is only a shard of that."""

    @property
    def span(self) -> range:
        return self.file.span(self.key, self.values)


@dataclass
class Read:
    """One request: a file's bytes from `start` up to `stop`, and the pieces in them."""

    file: TensorFile
    start: int
    stop: int
    pieces: list[TensorRange] = field(default_factory=list)

    def has_room_for(self, file: TensorFile, start: int, width: int) -> bool:
        is_near = file is self.file and 0 <= start - self.stop <= _GAP_BYTES
        is_aligned = (start - self.start) % width == 0  # torch needs values aligned to their width.
        return is_near and is_aligned and start + width <= self.start + READ_BYTES


def plan_reads(pieces: Iterable[TensorRange]) -> list[Read]:
    """Join pieces that lie close together, and cut them wherever a read is full."""
    reads: list[Read] = []
    wanted = (piece for piece in pieces if piece.values)
    for piece in sorted(wanted, key=lambda piece: (piece.file.name, piece.span.start)):
        file, start, values = piece.file, piece.span.start, piece.values
        width = file.dtype(piece.key).itemsize
        while values:
            if not (reads and reads[-1].has_room_for(file, start, width)):
                reads.append(Read(file, start, start))
            read = reads[-1]
            taken = values[: (read.start + READ_BYTES - start) // width]
            read.pieces.append(replace(piece, values=taken))
            read.stop = start = start + len(taken) * width
            values = values[len(taken) :]
    return reads


def read_pieces(
    pieces: Iterable[TensorRange], seen: Callable[[TensorRange, torch.Tensor], None]
) -> None:
    """Fill the targets. `seen` gets each piece's values, and must not write to them.

    The cuts of one piece follow each other.
    """
    # The values are only read, and copying them first would take longer than all the rest.
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    reads = plan_reads(pieces)
    with ThreadPoolExecutor(READERS, thread_name_prefix="read") as pool:
        requests = (pool.submit(read.file.read_bytes, read.start, read.stop) for read in reads)
        ahead = deque(next(requests) for _ in reads[:READERS])
        for read in reads:
            data = memoryview(ahead.popleft().result())
            if request := next(requests, None):
                ahead.append(request)
            for piece in read.pieces:
                span, dtype = piece.span, piece.file.dtype(piece.key)
                own = data[span.start - read.start : span.stop - read.start]
                values = torch.frombuffer(own, dtype=dtype)
                seen(piece, values)
                piece.target.fill(piece.offset + piece.values.start, values)
