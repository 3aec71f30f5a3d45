"""A round's snapshots: whether there is room for them, and at which steps to take them."""

import time
from collections.abc import Callable, Mapping

from mptj_api.protocol import Roster
from mptj_api.sizing import host
from mptj_trainer.output.checkpoints.checkpoint import CheckpointManifest
from mptj_trainer.output.snapshots import layout
from mptj_trainer.output.snapshots.pace import Pace
from mptj_trainer.output.snapshots.snapshotter import ShardTensors, Snapshotter, Spread
from mptj_trainer.ranks.world import World
from mptj_trainer.stores.tensor_files import Slice
from mptj_trainer.training.host_room import HostRoom
from mptj_trainer.vault.buffers import SnapshotId, Vault
from mptj_trainer.vault.holders import Holders

Describe = Callable[[], CheckpointManifest | None]
"""Called on another thread, once the device has finished the step. None gives the snapshot up."""


class Snapshots:
    """All ranks make the same calls at the same steps. Until `start`, they do nothing."""

    def __init__(self, world: World, vault: Vault | None = None) -> None:
        self._world, self._vault = world, vault
        self._snapshotter: Snapshotter | None = None
        self._cut: Callable[[], ShardTensors] = dict
        self._free_bytes: Callable[[], int] = int
        self._pace = Pace()
        self._last_step = self._updates = self._ask_at_update = 0
        self._answer: Callable[[], list[int]] | None = None
        """Waits for all ranks' word: how many steps to wait, and whether to give snapshots up."""
        self._held_seconds: float | None = None
        """For how long the loop has been held up by the attempt that is yet to be counted."""

    @property
    def on(self) -> bool:
        return self._snapshotter is not None

    def start(
        self,
        roster: Roster,
        slices: Callable[[], Mapping[str, Slice]],
        model_shards: int,
        *,
        fence: int,
        resumed: SnapshotId | None,
        room: HostRoom,
    ) -> None:
        world, vault, self._free_bytes = self._world, self._vault, room.free_bytes
        spread = Spread.of(world, model_shards, roster.wards)
        self._cut = lambda: spread.cut(slices())
        like, trouble = self._cut(), ""
        if vault and world.local_rank == 0:
            vault.release(but=resumed)
            each = world.local_size * layout.file_bytes(like)
            need = host.snapshot_bytes(each, len(spread.wards))
            trouble = room.shortfall(need, vault.held_bytes)
        if vault is None:
            trouble = "they need Linux, and ranks that may open the agent's /proc/PID/fd"
        elif roster.size > 1 and not roster.snapshot_port:
            trouble = "the operator is too old for them. Upgrade it"
        elif roster.remedies.unstaged_saves:
            trouble = "the host ran out of memory in an earlier round. Give the workers more"
        unwanted, troubled = world.add_up([not roster.snapshots, bool(trouble)])
        if troubled and not unwanted:
            self._tell(world.first_error(trouble))
        if vault and not (unwanted or troubled):
            holders = Holders(vault, roster)
            self._snapshotter = Snapshotter(world, holders, spread, like, fence, resumed)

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

    def after_step(self, step: int, capture: Callable[[], Describe]) -> None:
        """Begin one if every rank is ready. The answer also says when to ask again."""
        if not (snapshotter := self._snapshotter) or not self._answer:
            return
        wait, give_up = self._answer()
        self._answer, self._ask_at_update = None, self._updates + wait
        if give_up:
            tight_reason = "a worker was about to run out of memory. Give the workers more"
            self._stop(snapshotter.attempt.result().trouble or tight_reason)
        elif not wait:
            self._begin(snapshotter, step, capture)

    def take_now(self, step: int, capture: Callable[[], Describe]) -> None:
        """Whatever it costs. It goes on in the background, as any other."""
        if not (snapshotter := self._snapshotter) or not step:
            return
        last = snapshotter.attempt.result()
        if last.trouble:
            self._stop(last.trouble)
        elif not (last.committed and step == self._last_step):
            self._begin(snapshotter, step, capture)

    def wait(self) -> bool:
        """For the one under way. True if it is committed, and can do without any one worker."""
        snapshotter = self._snapshotter
        return bool(snapshotter and snapshotter.attempt.result().committed and snapshotter.mirrored)

    def release(self) -> None:
        """Give back what earlier snapshots hold. No rank may be reading or writing any."""
        if self._vault and self._world.local_rank == 0:
            self._vault.release()

    def _ask(self, snapshotter: Snapshotter) -> Callable[[], list[int]]:
        busy = not (snapshotter.attempt.done() and self._count_cost(snapshotter))
        tight = self._world.local_rank == 0 and self._free_bytes() < 0
        trouble = not busy and snapshotter.attempt.result().trouble
        wait = self._pace.steps_to_wait(self._updates, time.monotonic(), busy=busy)
        return self._world.hosts.begin_numbers((), maxima=[wait, tight or bool(trouble)])

    def _begin(self, snapshotter: Snapshotter, step: int, capture: Callable[[], Describe]) -> None:
        self._pace.begin(began := time.monotonic())
        snapshotter.begin(self._cut(), step, capture())
        self._last_step, self._held_seconds = step, time.monotonic() - began

    def _count_cost(self, snapshotter: Snapshotter) -> bool:
        """False if it is not known yet. On a CPU, the thread's work is taken from the step's."""
        taken = snapshotter.attempt.result()
        if self._held_seconds is None or snapshotter.copy is None:
            return True
        if (on_device := snapshotter.copy.device_wait_seconds()) is None:
            return False
        beside = taken.cpu_seconds if self._world.device.type == "cpu" else on_device
        self._pace.finish(self._held_seconds + beside, taken.seconds)
        self._held_seconds = None
        return True

    def _stop(self, trouble: str) -> None:
        assert self._snapshotter
        self._snapshotter.close()
        self._snapshotter = None
        self._world.meet()
        self.release()
        self._tell(trouble)

    def _tell(self, trouble: str) -> None:
        if self._world.is_lead:
            self._world.channel.send(snapshot_trouble=f"Snapshots are off, since {trouble}.")
