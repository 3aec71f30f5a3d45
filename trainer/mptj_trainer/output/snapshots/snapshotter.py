"""Taking one snapshot, on a thread beside training: copy, agree, mirror, commit."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import torch

from mptj_api.protocol.figures import Saved
from mptj_trainer.output.checkpoints import checkpoint
from mptj_trainer.output.checkpoints.checkpoint import CheckpointManifest
from mptj_trainer.output.checkpoints.host_shard import ShardTensors
from mptj_trainer.output.snapshots import layout
from mptj_trainer.output.snapshots.copying import SideCopy
from mptj_trainer.output.snapshots.layout import ShardFile
from mptj_trainer.output.snapshots.loan import Loan
from mptj_trainer.ranks import cgroups
from mptj_trainer.ranks.world import World
from mptj_trainer.snapshot_buffers.buffers import Buffer, BufferPair, Label, SnapshotId, free_one
from mptj_trainer.snapshot_buffers.holders import Holders
from mptj_trainer.stores.run_folder import shard_file
from mptj_trainer.stores.tensor_files import Slice, shard_rows

_MIRROR_TRIES = 3
Describe = Callable[[], CheckpointManifest | None]
"""Gives a snapshot's manifest, on another thread, once the device has finished the step. None
gives the snapshot up."""


@dataclass(frozen=True)
class Spread:
    """How a snapshot is cut up. If each worker has the whole model, each keeps a whole snapshot."""

    index: int
    shards: int
    mirrored_peers: list[int]
    """The workers whose shards this one mirrors."""

    @classmethod
    def of(cls, world: World, model_shards: int, mirrored_peers: list[int]) -> "Spread":
        if model_shards <= world.local_size:
            return cls(world.local_rank, world.local_size, [])
        return cls(world.rank, world.size, mirrored_peers)

    def cut(self, slices: Mapping[str, Slice]) -> ShardTensors:
        """Return this rank's rows. Buffers are copied now, as a forward pass may change them."""
        shard = {}
        for name, whole in slices.items():
            part = whole.part(shard_rows(whole.shape[0], self.index, self.shards))
            shard[name] = part.clone() if name.startswith("buffers/") else part
        return shard


@dataclass(frozen=True)
class Taken:
    """How an attempt went. The times differ between ranks, and the rest does not."""

    committed: bool = False
    seconds: float = 0
    cpu_seconds: float = 0
    trouble: str = ""
    """Why this was the round's last attempt."""


class Snapshotter:
    """Fills one of two sets of buffers, while the other keeps the last committed snapshot.

    `has_room` says whether each of the worker's ranks may take so many bytes more.
    """

    def __init__(
        self,
        world: World,
        holders: Holders,
        spread: Spread,
        like: ShardTensors,
        fence: int,
        resumed: SnapshotId | None,
        has_room: Callable[[int], bool],
    ) -> None:
        self.copy: SideCopy | None = None
        self.mirrored = True
        """Whether a committed snapshot can do without any one worker."""
        self.expects_more = True
        """Whether to keep buffers ready for a further attempt. Set it between attempts."""
        self._world, self._holders, self._spread = world, holders, spread
        self._fence, self._kept, self._has_room = fence, resumed, has_room
        self._kept_before: SnapshotId | None = None
        self._copied: Future[tuple[SnapshotId, ShardFile]] = Future()
        """Done once the last attempt's shard is in host memory."""
        self._loan: Loan | None = None
        """The shard that is lent, until all ranks agree that their writers have returned theirs."""
        self._has_warned = False
        self._pairs = holders.buffers.shards[world.local_rank][: 1 + len(spread.mirrored_peers)]
        self._files: dict[str, ShardFile] = {}
        self._mirrors: dict[str, memoryview] = {}
        self._mirror_failures = 0
        on_gpu = world.device.type == "cuda"
        self._stream = torch.cuda.Stream(world.device) if on_gpu else None
        self._group = world.new_host_group("snapshots")
        self._sizes = self._gather(layout.file_bytes(like))
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="snapshot")
        self.attempt: Future[Taken] = self._thread.submit(self._make_room, like, Taken())

    @property
    def is_settled(self) -> bool:
        """Whether the next attempt's buffers are allocated and pinned, which is done only once."""
        return self.attempt.done() and all(file.pinning.done() for file in self._files.values())

    def begin(self, shard: ShardTensors, step: int, describe: Describe) -> None:
        """Begin an attempt. The one before must be over, unless it only made room."""
        self.copy, self._copied = SideCopy(self._world.device, self._stream), Future()
        work = self.attempt, shard, SnapshotId(self._fence, step), self.copy, describe
        self.attempt = self._thread.submit(self._attempt, *work)

    def keeps(self, step: int) -> bool:
        """Whether the committed snapshot is this round's of that step. Ask between attempts."""
        return self._kept == SnapshotId(self._fence, step)

    def lend(self) -> Loan | None:
        """The last attempt's shard, once it is in host memory. None if that attempt copied none.

        All ranks call this, and only when all have returned the loan before.
        """
        wait([self._copied, self.attempt], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
        if not self._copied.done():
            return None
        self._loan = loan = Loan(*self._copied.result())
        self._thread.submit(self._detach_loan)  # The attempt may be over, and not committed.
        return loan

    def close(self) -> None:
        """Free the buffers, once the last attempt is over. All ranks call this."""
        self._thread.shutdown()
        for file in self._files.values():
            file.close()
        self._files, self._mirrors = {}, {}
        buffers, world = self._holders.buffers, self._world
        world.meet()
        manifests = [buffers.manifests] if world.local_rank == 0 else []
        for buffer in chain(*buffers.shards[world.local_rank], *manifests):
            if self._loan:
                self._loan.release(buffer)
            else:
                buffer.release()
        world.meet()

    def _attempt(
        self,
        before: Future[Taken],
        shard: ShardTensors,
        snapshot: SnapshotId,
        copy: SideCopy,
        describe: Describe,
    ) -> Taken:
        try:
            if trouble := before.result().trouble:
                return Taken(trouble=trouble)
            taken = self._take(shard, snapshot, copy, describe) if self._avoid_loan() else Taken()
        finally:
            copy.give_up()
        if self.expects_more:
            self._detach_loan()
        return taken

    def _avoid_loan(self) -> bool:
        """Choose buffers that no rank is writing a checkpoint from. False if there are none."""
        if (loan := self._loan) is None or loan.snapshot == self._kept:
            return True
        in_use, needed = self._add_up([not loan.is_returned, loan.needs_buffer])
        if not in_use:
            self._loan = None
        if not (in_use and needed):
            return True
        if not self._has_warned:
            self._has_warned = True
            self._world.warn(
                f"The checkpoint of step {loan.snapshot.step} is slow to write, and a worker has "
                "no memory for a copy of it. Until such a write is over, a fault may cost the "
                "steps since it began. Give the workers more memory."
            )
        if loan.snapshot != self._kept_before:
            return False  # It was never committed, so the other buffers hold the only snapshot.
        self._kept = loan.snapshot
        return True

    def _detach_loan(self) -> None:
        """If the next snapshot needs the buffer that is lent, move its writer to a copy."""
        if (loan := self._loan) and loan.snapshot != self._kept and loan.needs_buffer:
            with suppress(OSError, MemoryError):
                if self._has_room(self._sizes[0]):
                    loan.detach()

    def _take(
        self, shard: ShardTensors, snapshot: SnapshotId, copy: SideCopy, describe: Describe
    ) -> Taken:
        began, cpu_began = time.monotonic(), time.thread_time()
        copy.run(lambda: self._overwrite(shard))
        own, *mirrors = map(self._free, self._pairs)
        self._copied.set_result((snapshot, self._files[own.path]))
        checksum = self._files[own.path].finish()
        own.seal(self._label(snapshot, self._spread.index))
        # Past this, no rank has had a collective fail, which could have left rubbish in any shard.
        checksums = self._gather(checksum)
        if not self._commit_manifest(snapshot, checksums, describe):
            return Taken()
        if self.mirrored and not self._mirror_all(snapshot, mirrors):
            return Taken(seconds=time.monotonic() - began)
        self._kept_before, self._kept = self._kept, snapshot
        self._world.channel.send(snapshot=Saved(step=snapshot.step, time=time.time()))
        taken = Taken(True, time.monotonic() - began, time.thread_time() - cpu_began)
        if len(self._files) == 2 or not self.expects_more:
            return taken
        for pair in self._holders.buffers.shards[self._world.local_rank][len(self._pairs) :]:
            for buffer in pair:
                buffer.release()  # An earlier round had more mirrored peers.
        return self._make_room(shard, taken)

    def _overwrite(self, shard: ShardTensors) -> None:
        for pair in self._pairs:
            self._free(pair).clear()
        self._files[self._free(self._pairs[0]).path].copy(shard)

    def _commit_manifest(
        self, snapshot: SnapshotId, checksums: list[int], describe: Describe
    ) -> bool:
        text = b""
        if self._world.is_lead and (manifest := describe()):
            text = checkpoint.encode_manifest(manifest.but(header_checksums=checksums))
        if not (size := self._add_up([len(text)])[0]):
            return False
        data = bytearray(text or size)  # The lead's text, added to every other rank's zeros.
        self._group.begin(torch.frombuffer(data, dtype=torch.uint8))()
        if self._world.local_rank == 0:
            name, shards = checkpoint.MANIFEST_FILE, self._spread.shards
            label = Label(snapshot=snapshot, name=name, size=size, shards=shards)
            self._free(self._holders.buffers.manifests).put(label, bytes(data))
        return True

    def _mirror_all(self, snapshot: SnapshotId, buffers: list[Buffer]) -> bool:
        """Fetch the peers' shards. Return whether to commit: after some failures, unmirrored."""
        roster, problem = self._holders.roster, ""
        for peer, buffer in zip(self._spread.mirrored_peers, buffers, strict=True):
            label, address = self._label(snapshot, self._index_at(peer)), roster.peers[peer]
            try:
                self._holders.read_into(self._mirrors[buffer.path], address, snapshot, label.name)
            except OSError as error:
                problem = f"{address} gives no shard at port {roster.snapshot_port} ({error})"
            else:
                buffer.seal(label)
        failed = self._add_up([bool(problem)])[0]
        self._mirror_failures = self._mirror_failures + 1 if failed else 0
        self.mirrored = self._mirror_failures < _MIRROR_TRIES
        if problem and not self.mirrored:
            self._world.channel.send(
                snapshot_trouble=f"Snapshots have no mirror in this round, since {problem}. A lost "
                "worker costs the steps since the last checkpoint. Open that port between workers."
            )
        return not (failed and self.mirrored)

    def _make_room(self, like: ShardTensors, taken: Taken) -> Taken:
        """Allocate the next snapshot's buffers ahead of it, so that no update waits for that."""
        own, *mirrors = map(self._free, self._pairs)
        failed, held = False, sum(buffer.capacity for buffer in (own, *mirrors))
        try:
            # Other workers on this node may have counted on the same memory.
            if len(self._pairs) * self._sizes[0] - held > cgroups.free_memory_bytes():
                raise MemoryError
            self._files[own.path] = ShardFile(own, like, self._world.channel.note)
            for peer, buffer in zip(self._spread.mirrored_peers, mirrors, strict=True):
                pages = buffer.map(self._sizes[self._index_at(peer)])
                self._mirrors[buffer.path] = memoryview(pages)
        except (OSError, MemoryError):
            failed = True
        if self._add_up([failed])[0]:
            return Taken(trouble="a worker can't allocate their memory")
        return taken

    def _free(self, pair: BufferPair) -> Buffer:
        return free_one(pair, self._kept)

    def _index_at(self, worker: int) -> int:
        return worker * self._world.local_size + self._world.local_rank

    def _label(self, snapshot: SnapshotId, index: int) -> Label:
        return Label(snapshot=snapshot, name=shard_file(index), size=self._sizes[index])

    def _gather(self, number: int) -> list[int]:
        """Return a number for each shard, from the first rank that has the shard."""
        return self._add_up([number * (i == self._world.rank) for i in range(self._spread.shards)])

    def _add_up(self, numbers: list[int]) -> list[int]:
        return self._group.begin_numbers(numbers)()
