"""A rank's shard in host memory, which is pinned piece by piece in the background.

Pinning holds a lock of the driver, for which the node's other CUDA calls wait, and some kernels
refuse a large pin. So the pieces are small, with a pause after each. Nothing waits for them: a
copy to a piece that is not pinned, or not yet, is only slower.
"""

import mmap
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait

import torch

from mptj_trainer.stores.tensor_files import widest_first

ShardTensors = Mapping[str, torch.Tensor]

PIECE_BYTES = 64 * 2**20

_CANNOT_PIN = {
    1: "cudaErrorInvalidValue",
    2: "cudaErrorMemoryAllocation",
    304: "cudaErrorOperatingSystem",
    801: "cudaErrorNotSupported",
}
"""The host's refusals. Any other code tells of the GPU or its driver."""


class HostShard:
    """Tensors of the shapes of `like`, in a file's order, from byte `start` of touched pages.

    `note` tells the user if the host refuses to pin them.
    """

    def __init__(
        self, pages: mmap.mmap, like: ShardTensors, note: Callable[[str], None], start: int = 0
    ) -> None:
        self.spans: dict[str, slice] = {}
        """The bytes of each tensor."""
        for name, tensor in widest_first(like):
            self.spans[name] = slice(start, start + tensor.nbytes)
            start += tensor.nbytes
        self.pinning: Future[None] = Future()
        self._like = {name: torch.empty_like(each, device="meta") for name, each in like.items()}
        self._bytes, self._note = torch.frombuffer(pages, dtype=torch.uint8), note
        self._closing = threading.Event()
        self._pinned: list[torch.Tensor] = []
        self._unpin = weakref.finalize(self, _unpin, self._pinned)
        self._unpin.atexit = False
        if on_gpu := {name: tensor.device for name, tensor in like.items() if tensor.is_cuda}:
            pages.madvise(mmap.MADV_DONTFORK)  # A fork copies pinned pages at once.
            parts = (part for name in on_gpu for part in _cut_at_pieces(self.spans[name]))
            piece_numbers = sorted({part.start // PIECE_BYTES for part in parts})
            work = piece_numbers, next(iter(on_gpu.values()))
            threading.Thread(target=self._pin, args=work, name="pinning", daemon=True).start()
        else:
            self.pinning.set_result(None)

    def tensors_in(self, pages: mmap.mmap) -> ShardTensors:
        """The tensors, as views of any mapping of the same bytes."""
        flat = torch.frombuffer(pages, dtype=torch.uint8)
        return {
            name: flat[self.spans[name]].view(like.dtype).view(like.shape)
            for name, like in self._like.items()
        }

    def copy(self, shard: ShardTensors) -> None:
        """Copy a shard here. From a GPU, the copies may only be queued on the current stream."""
        if self.pinning.done():
            self.pinning.result()  # Raises if the GPU has failed.
        for name, tensor in shard.items():
            span = self.spans[name]
            for part in _cut_at_pieces(span):  # CUDA refuses a copy across two pins.
                source = tensor.reshape(-1).view(torch.uint8)
                source = source[part.start - span.start : part.stop - span.start]
                self._bytes[part].copy_(source, non_blocking=True)

    def close(self) -> None:
        """Unpin the pages. No copy may be under way."""
        self._closing.set()
        wait([self.pinning])
        self._unpin()

    def _pin(self, piece_numbers: list[int], device: torch.device) -> None:
        """Runs on a thread that does nothing else: after a refusal, its next launch would fail."""
        try:
            torch.cuda.set_device(device)
            for number in piece_numbers:
                piece, began = self._bytes[number * PIECE_BYTES :][:PIECE_BYTES], time.monotonic()
                code = int(torch.cuda.cudart().cudaHostRegister(piece.data_ptr(), piece.nbytes, 0))
                if refusal := _CANNOT_PIN.get(code):
                    self._note(
                        f"The host refuses to pin more memory ({refusal}), so copies from "
                        f"{device} for snapshots and checkpoints are slower."
                    )
                    break
                torch.cuda.check_error(code)
                self._pinned.append(piece)
                if self._closing.wait(time.monotonic() - began):
                    break
        except Exception as error:
            self.pinning.set_exception(error)
        else:
            self.pinning.set_result(None)


def _cut_at_pieces(span: slice) -> Iterator[slice]:
    start = span.start
    while start < span.stop:
        stop = min(start - start % PIECE_BYTES + PIECE_BYTES, span.stop)
        yield slice(start, stop)
        start = stop


def _unpin(pieces: list[torch.Tensor]) -> None:
    for piece in pieces:
        torch.cuda.check_error(int(torch.cuda.cudart().cudaHostUnregister(piece.data_ptr())))
