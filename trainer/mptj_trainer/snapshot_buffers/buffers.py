"""Memory that belongs to the agent, and so outlives the ranks that fill it.

A buffer is a file with no name, which the kernel frees when the agent ends. It holds a label, and
then one file of a snapshot. The label is cleared first and written last.
"""

import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import Field, ValidationError

from mptj_api.protocol.down import MAX_MIRRORED_PEERS
from mptj_api.wire import Record
from mptj_trainer.snapshot_buffers.pages import touch

LABEL_BYTES = mmap.PAGESIZE


class SnapshotId(NamedTuple):
    """Names a snapshot. As with checkpoints, a later round's sorts after, whatever its step."""

    fence: int
    step: int


class Label(Record):
    snapshot: SnapshotId
    name: str = Field(max_length=64)
    size: int = Field(ge=0)
    shards: int | None = None
    """How many shards the snapshot has. Only the manifest's label says."""


class Buffer(Record):
    path: str

    @property
    def capacity(self) -> int:
        return Path(self.path).stat().st_size

    def label(self) -> Label | None:
        with suppress(ValidationError), Path(self.path).open("rb") as file:
            return Label.model_validate_json(file.read(LABEL_BYTES).rstrip())
        return None

    def holds(self, snapshot: SnapshotId | None) -> bool:
        return (label := self.label()) is not None and label.snapshot == snapshot

    def seal(self, label: Label) -> None:
        self._write(0, label.to_json().encode().ljust(LABEL_BYTES))

    def clear(self) -> None:
        self._write(0, b" " * LABEL_BYTES)

    def put(self, label: Label, data: bytes) -> None:
        self.clear()
        self._write(LABEL_BYTES, data)
        self.seal(label)

    def release(self) -> None:
        os.truncate(self.path, 0)

    def map(self, size: int) -> mmap.mmap:
        """Map empty room for a file, and take its pages now, so that a lack is no SIGBUS."""
        self.clear()
        with Path(self.path).open("r+b") as file:
            file.truncate(LABEL_BYTES + size)
            pages = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED, offset=LABEL_BYTES)
            touch(pages, lambda: os.posix_fallocate(file.fileno(), LABEL_BYTES, size))
            return pages

    def map_privately(self, size: int) -> mmap.mmap:
        """Map the file copy-on-write. `touch` makes the copies, and `release` takes even those."""
        with Path(self.path).open("rb") as file:
            return mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE, offset=LABEL_BYTES)

    def read_into(self, target: memoryview, start: int) -> int:
        with Path(self.path).open("rb") as file:
            file.seek(LABEL_BYTES + start)
            return file.readinto(target)

    def parts(self, start: int, size: int, part_bytes: int) -> Iterator[bytes]:
        """Yield `size` bytes of the file, or as many as there are."""
        with Path(self.path).open("rb") as file:
            file.seek(LABEL_BYTES + start)
            for first in range(0, size, part_bytes):
                yield file.read(min(part_bytes, size - first))

    def _write(self, start: int, data: bytes) -> None:
        with Path(self.path).open("r+b") as file:
            file.seek(start)
            file.write(data)


BufferPair = tuple[Buffer, Buffer]
"""One buffer keeps the last committed snapshot while the other takes the next."""


def free_one(pair: BufferPair, kept: SnapshotId | None) -> Buffer:
    """Return the buffer that takes the next snapshot while the pair keeps `kept`."""
    return pair[pair[0].holds(kept)]


class SnapshotBuffers(Record):
    """A worker's buffers. They take no memory until they are used."""

    token_path: str
    manifests: BufferPair
    shards: list[list[BufferPair]]
    """For each local rank: a pair for its own shard, and then one for each mirrored peer's."""

    @classmethod
    def create(cls, ranks: int, owner: object) -> Self | None:
        """Create buffers that last as long as `owner`. None on a system with no `memfd`."""
        if sys.platform != "linux":
            return None

        def path() -> str:
            descriptor = os.memfd_create("mptj-snapshot")
            weakref.finalize(owner, os.close, descriptor)
            return f"/proc/{os.getpid()}/fd/{descriptor}"

        def pair() -> BufferPair:
            return Buffer(path=path()), Buffer(path=path())

        shards = [[pair() for _ in range(1 + MAX_MIRRORED_PEERS)] for _ in range(ranks)]
        return cls(token_path=path(), manifests=pair(), shards=shards)

    @property
    def can_be_opened(self) -> bool:
        return os.access(self.token_path, os.W_OK)

    @property
    def token(self) -> bytes:
        """The job's token, once a rank has put it here."""
        return Path(self.token_path).read_bytes()

    def set_token(self, token: bytes) -> None:
        with Path(self.token_path).open("r+b") as file:  # Not emptied first: it may be in use.
            file.write(token)

    @property
    def held_bytes(self) -> int:
        return sum(buffer.capacity for buffer in self._all())

    def bytes_of(self, snapshot: SnapshotId | None) -> int:
        return sum(buffer.capacity for buffer in self._all() if buffer.holds(snapshot))

    def _all(self) -> Iterator[Buffer]:
        yield from self.manifests
        yield from (buffer for pairs in self.shards for pair in pairs for buffer in pair)

    def labels(self) -> list[Label]:
        return [label for buffer in self._all() if (label := buffer.label())]

    def find(self, snapshot: SnapshotId, name: str) -> Buffer:
        for buffer in self._all():
            if (label := buffer.label()) and (label.snapshot, label.name) == (snapshot, name):
                return buffer
        raise FileNotFoundError(name)

    def empty_for_reuse(self, mirrors: int, *, but: SnapshotId | None) -> None:
        """Forget all other snapshots, but keep the pages that the next snapshot will fill.

        Allocating pages takes several times as long as filling them, and the first update waits.
        """
        in_use = (pair for pairs in self.shards for pair in pairs[: 1 + mirrors])
        refilled = [free_one(pair, but) for pair in in_use if any(b.holds(but) for b in pair)]
        for buffer in self._all():
            if buffer in refilled:
                buffer.clear()
            elif not buffer.holds(but):
                buffer.release()

    def release(self, but: SnapshotId | None = None) -> None:
        for buffer in self._all():
            if not buffer.holds(but):
                buffer.release()
