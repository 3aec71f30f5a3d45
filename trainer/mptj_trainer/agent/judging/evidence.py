"""What the agent knows of a round on its worker."""

from dataclasses import dataclass, field

from mptj_api.protocol.down import Roster
from mptj_api.protocol.figures import Setup
from mptj_api.protocol.up import Activity, Ending, Position, StorageWait
from mptj_api.spec import AnyJobSpec
from mptj_trainer.agent.judging.watchdog import Watchdog
from mptj_trainer.ranks.channel import LAUNCHER, RankEvent


@dataclass
class Evidence:
    """The facts that the supervisor gathers, and from which `verdict` decides."""

    spec: AnyJobSpec
    device: str
    roster: Roster
    watchdog: Watchdog
    stop_asked: bool = False
    abort_asked: bool = False

    # What the ranks have said.
    connected_ranks: set[int] = field(default_factory=set)
    has_begun: bool = False
    """The trainer is ready for its first step, or the script runs."""
    setup: Setup | None = None
    activities: dict[int, Activity] = field(default_factory=dict)
    warming_up: dict[int, bool] = field(default_factory=dict)
    storage_waits: dict[int, StorageWait] = field(default_factory=dict)
    endings: dict[int, Ending] = field(default_factory=dict)
    vanished_at: float | None = None
    """When a rank first closed its socket without having sent an ending."""

    # What the supervisor has looked up.
    launcher_is_gone: bool = False
    launcher_error: BaseException | None = None
    """Why torchrun could not be started."""
    oom_killed: bool = False
    """The kernel has killed a process of this container for its memory, during the round."""
    uncaught_exception: str = ""
    """The C++ exception that the ranks' stderr tells of."""
    positions: list[Position] = field(default_factory=list)
    """While work has paused: how far each rank that answers has come in its collectives."""
    lost_peer: str | None = None
    """The address of a worker that has been out of reach for too long."""

    @property
    def storage_wait(self) -> StorageWait | None:
        """The longest wait for storage that is under way."""
        waits = (wait for wait in self.storage_waits.values() if wait.seconds)
        return max(waits, key=lambda wait: wait.seconds, default=None)

    def hear(self, event: RankEvent) -> None:
        self.watchdog.hear(event)
        self.setup = event.setup or self.setup
        self.has_begun |= event.setup is not None or event.activity is Activity.RUNNING
        if event.rank != LAUNCHER:
            self.connected_ranks.add(event.rank)
            self.warming_up.setdefault(event.rank, True)
        if event.warming_up is not None:
            self.warming_up[event.rank] = event.warming_up
        if event.activity:
            self.activities[event.rank] = event.activity
        if event.storage:
            self.storage_waits[event.rank] = event.storage
        # Two threads of a rank may each find a fault, and one be the echo of the other.
        earlier = self.endings.get(event.rank)
        if event.ending and (earlier is None or earlier.echo):
            self.endings[event.rank] = event.ending

    def note_hang_up(self, rank: int, now: float) -> None:
        """Record that a rank has closed its socket, which happens only as it exits."""
        self.connected_ranks.discard(rank)
        self.watchdog.forget(rank)
        if rank != LAUNCHER and rank not in self.endings:
            self.vanished_at = self.vanished_at or now
