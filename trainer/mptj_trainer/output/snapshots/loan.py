"""A snapshot's shard, lent to the thread that writes it to storage as a checkpoint."""

import mmap
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from mptj_trainer.output.checkpoints.host_shard import ShardTensors
from mptj_trainer.output.snapshots.layout import ShardFile
from mptj_trainer.snapshot_buffers.buffers import Buffer, SnapshotId
from mptj_trainer.snapshot_buffers.pages import touch


class Loan:
    """The writer reads the buffer through a private mapping, which takes no memory of its own.

    If the buffer is needed before the write is over, `detach` has the kernel copy the pages behind
    that mapping. The writer takes no part in that, so it may be stuck in a call to storage.
    """

    def __init__(self, snapshot: SnapshotId, file: ShardFile) -> None:
        self.snapshot, self._file = snapshot, file
        self._pages: mmap.mmap | None = file.buffer.map_privately(file.size)
        self._returned: Future[None] = Future()
        self._is_detached = False

    @property
    def is_returned(self) -> bool:
        return self._returned.done()

    @property
    def needs_buffer(self) -> bool:
        """Whether the buffer must not be overwritten yet."""
        return not (self._is_detached or self.is_returned)

    @contextmanager
    def tensors(self) -> Iterator[ShardTensors]:
        """The shard, for the writer alone. Leaving the block returns the loan."""
        assert self._pages is not None
        try:
            yield self._file.tensors_in(self._pages)
        finally:
            self._pages = None
            self._returned.set_result(None)

    def detach(self) -> None:
        """Give the writer a copy of its own, which is freed when the write is over."""
        if (pages := self._pages) is not None:
            touch(pages)
        self._is_detached = True

    def release(self, buffer: Buffer) -> None:
        """Free a buffer: at once or, if it is the one that is lent, when the write is over."""
        if buffer == self._file.buffer:
            buffer.clear()
            self._returned.add_done_callback(lambda _: buffer.release())
        else:
            buffer.release()
