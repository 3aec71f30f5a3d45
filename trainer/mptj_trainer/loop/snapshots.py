"""A round's snapshots: whether there is room for them, and at which steps to take them."""

import time
from collections.abc import Callable

from mptj_api.protocol.down import Roster
from mptj_api.sizing import host
from mptj_trainer.loop.host_room import HostRoom
from mptj_trainer.output.checkpoints.checkpointer import Checkpointer, ShardSource
from mptj_trainer.output.snapshots import layout
from mptj_trainer.output.snapshots.pace import Pace
from mptj_trainer.output.snapshots.snapshotter import Describe, Snapshotter, Spread, Taken
from mptj_trainer.ranks.world import World
from mptj_trainer.snapshot_buffers.buffers import SnapshotBuffers
from mptj_trainer.snapshot_buffers.holders import Holders


def _never_committed() -> None:
    return None


class Snapshots:
    """Paces a round's snapshots. All ranks make the same calls at the same steps."""

    def __init__(
        self,
        world: World,
        roster: Roster,
        buffers: SnapshotBuffers | None,
        checkpointer: Checkpointer,
        model_shards: int,
        room: HostRoom,
    ) -> None:
        self._world, self._roster, self._buffers, self._room = world, roster, buffers, room
        self._checkpointer = checkpointer
        self._spread = Spread.of(world, model_shards, roster.mirrored_peers)
        self._describe: Describe = _never_committed
        """Describes the last attempt."""
        self._snapshotter: Snapshotter | None = None
        self._pace = Pace()
        self._last_step = self._updates = self._ask_at_update = 0
        self._answer: Callable[[], list[int]] | None = None
        """Waits for all ranks' maxima: steps to wait, whether to give up, a snapshot's steps."""
        self._held_seconds: float | None = None
        """For how long the loop has been held up by the attempt that is yet to be counted."""
        self._began_settled = False
        """Whether that attempt's cost says what later ones will cost."""

    @property
    def on(self) -> bool:
        return self._snapshotter is not None

    def start(self, *, wanted: bool, fence: int) -> None:
        """Turn snapshots on, if every rank wants them and has room."""
        world, roster, buffers, room = self._world, self._roster, self._buffers, self._room
        spread, source = self._spread, self._checkpointer.resumed
        resumed = source.in_memory.snapshot if source and source.in_memory else None
        like, trouble = spread.cut(self._checkpointer.slices()), ""
        mirrors = len(spread.mirrored_peers)
        need = host.snapshot_bytes(world.local_size * layout.file_bytes(like), mirrors)
        if buffers and world.local_rank == 0:
            buffers.empty_for_reuse(mirrors, but=resumed)
            trouble = room.shortfall(need, held=buffers.held_bytes, kept=buffers.bytes_of(resumed))
        if buffers is None:
            trouble = "they need Linux, and ranks that may open the agent's /proc/PID/fd"
        elif roster.remedies.unstaged_saves:
            trouble = "the host ran out of memory in an earlier round. Give the workers more"
        unwanted, troubled = world.add_up([not wanted, bool(trouble)])
        if troubled and not unwanted:
            self._tell(world.first_error(trouble))
        if buffers and not (unwanted or troubled):
            holders = Holders(buffers, roster)

            def has_room(more: int) -> bool:
                return room.fits(more, max(need, holders.buffers.held_bytes))

            self._snapshotter = Snapshotter(world, holders, spread, like, fence, resumed, has_room)
        elif buffers and world.local_rank == 0:
            buffers.release(but=resumed)

    def before_update(self) -> None:
        """Make the update wait for a copy under way, and ask beside it whether another is due."""
        if not (snapshotter := self._snapshotter):
            return
        if snapshotter.copy and self._held_seconds is not None:
            began = time.monotonic()
            snapshotter.copy.before_update()
            self._held_seconds += time.monotonic() - began
        self._updates += 1
        if self._updates >= self._ask_at_update:
            self._answer = self._ask(snapshotter)

    def after_step(self, step: int, capture: Callable[[], Describe], next_save: int) -> None:
        """Begin a snapshot if every rank is ready, unless it would outlast step `next_save`.

        That step's checkpoint needs a snapshot of its own, and would have to wait for this one.
        """
        if not (snapshotter := self._snapshotter) or not self._answer:
            return
        wait, give_up, steps_under_way = self._answer()
        if not wait and next_save - step <= steps_under_way:
            wait = next_save - step
        self._answer, self._ask_at_update = None, self._updates + wait
        if give_up:
            tight_reason = "a worker was about to run out of memory. Give the workers more"
            self._stop(snapshotter.attempt.result().trouble or tight_reason)
        elif not wait:
            self._begin(snapshotter, step, capture)

    def take_now(self, step: int, capture: Callable[[], Describe]) -> None:
        """Begin a snapshot of this step, ignoring the pace limit, unless it has one."""
        if not (snapshotter := self._snapshotter) or not step:
            return
        # The round's first needs no wait here: the snapshot thread makes room for it first.
        last = snapshotter.attempt.result() if snapshotter.copy else Taken()
        if last.trouble:
            self._stop(last.trouble)
        elif not snapshotter.keeps(step):  # Two of one step could not be told apart.
            self._begin(snapshotter, step, capture)

    def would_hold_up_save(self, step: int) -> bool:
        """Return whether this step's checkpoint would wait for an earlier step's snapshot."""
        if not (snapshotter := self._snapshotter) or step == self._last_step:
            return False
        return bool(self._world.add_up([not snapshotter.attempt.done()])[0])

    def lend(self, step: int, describe: Describe) -> ShardSource | None:
        """Return a snapshot of this step to write a checkpoint from, or None if they are off.

        The step's results must have been read, and the checkpoint before must be committed.
        """
        if not (snapshotter := self._snapshotter):
            return None
        # A snapshot that was begun before a withheld step was replayed has outdated weights.
        is_begun = step == self._last_step and self._describe() is not None
        if not (is_begun and (loan := snapshotter.lend())):
            snapshotter.attempt.result()
            if not step:
                describe = _never_committed  # A round can make step 0 again.
            self._begin(snapshotter, step, lambda: describe)
            loan = snapshotter.lend()
        if loan:
            return ShardSource(self._spread.shards, loan.tensors())
        self._stop(snapshotter.attempt.result().trouble)
        return None

    def wait(self) -> None:
        """Return when the snapshot under way, if any, is over."""
        if self._snapshotter:
            self._snapshotter.attempt.result()

    def take_last(self, step: int, capture: Callable[[], Describe]) -> bool:
        """Take the round's last snapshot. Return whether it is committed and mirrored."""
        self.wait()  # An earlier attempt must still make room for this one.
        if self._snapshotter:
            self._snapshotter.expects_more = False
        self.take_now(step, capture)
        self.wait()
        snapshotter = self._snapshotter
        return bool(snapshotter and snapshotter.keeps(step) and snapshotter.mirrored)

    def release(self) -> None:
        """Give back what earlier snapshots hold. No rank may be reading or writing any."""
        if self._buffers and self._world.local_rank == 0:
            self._buffers.release()

    def _ask(self, snapshotter: Snapshotter) -> Callable[[], list[int]]:
        busy = not (snapshotter.attempt.done() and self._count_cost(snapshotter))
        tight = self._world.local_rank == 0 and self._room.free_bytes() < 0
        trouble = not busy and snapshotter.attempt.result().trouble
        wait = self._pace.steps_to_wait(self._updates, time.monotonic(), busy=busy)
        maxima = wait, tight or bool(trouble), self._pace.steps_under_way
        return self._world.hosts.begin_numbers((), maxima=maxima)

    def _begin(self, snapshotter: Snapshotter, step: int, capture: Callable[[], Describe]) -> None:
        self._pace.begin(began := time.monotonic())
        self._began_settled = snapshotter.is_settled
        shard, self._describe = self._spread.cut(self._checkpointer.slices()), capture()
        snapshotter.begin(shard, step, self._describe)
        self._last_step, self._held_seconds = step, time.monotonic() - began

    def _count_cost(self, snapshotter: Snapshotter) -> bool:
        """Tell the pace what the last attempt cost. Return False if that is not known yet."""
        taken = snapshotter.attempt.result()
        if self._held_seconds is None or snapshotter.copy is None:
            return True
        if (on_device := snapshotter.copy.device_wait_seconds()) is None:
            return False
        # On a CPU, the snapshot thread takes its time from the step.
        beside = taken.cpu_seconds if self._world.device.type == "cpu" else on_device
        cost = self._held_seconds + beside
        self._pace.finish(cost if self._began_settled else None, taken.seconds)
        self._held_seconds = None
        return True

    def _stop(self, trouble: str) -> None:
        assert self._snapshotter
        self._snapshotter.close()
        self._snapshotter = None
        self._checkpointer.stage()
        self._tell(trouble)

    def _tell(self, trouble: str) -> None:
        if self._world.is_lead:
            self._world.channel.send(snapshot_trouble=f"Snapshots are off, since {trouble}.")
