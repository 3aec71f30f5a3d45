"""Telling the agent, and the other workers, that this rank waits for storage."""

import threading
import time
from contextlib import suppress

from mptj_api.protocol.up import StorageWait
from mptj_api.spec import RecoverySpec
from mptj_trainer.ranks.channel import HEARTBEAT_SECONDS, Channel
from mptj_trainer.ranks.world import World
from mptj_trainer.stores import outages

_SLOW_CALL_SECONDS = 30
_EXCUSING_CALL_SECONDS = 10
"""Not yet a wait, but a good part of the shortest stall timeout that the watchdog may choose."""
_WAITS = "storage-waits"


def tell_of_waits(world: World, recovery: RecoverySpec) -> None:
    """From here on this rank waits for storage. Its watchdog must hear of that in time."""
    _wait_within(recovery)
    threading.Thread(target=_tell_agent, args=(world.channel,), daemon=True).start()
    if world.size > world.local_size:
        threading.Thread(target=_tell_peers, args=(world,), daemon=True).start()


def _wait_within(timeouts: RecoverySpec) -> None:
    shortest = min(timeouts.stall_timeout_seconds, timeouts.startup_timeout_seconds)
    outages.wait_from_now_on(min(_SLOW_CALL_SECONDS, shortest / 2))


def _tell_agent(channel: Channel) -> None:
    wait = None
    while True:
        time.sleep(HEARTBEAT_SECONDS)
        if channel.settings:
            _wait_within(channel.settings)
        before, wait = wait, outages.longest_wait()
        if wait or before:
            channel.send(storage=wait or StorageWait(seconds=0), excused=True)
        elif outages.longest_call_seconds() > _EXCUSING_CALL_SECONDS:
            channel.send(excused=True)


def _tell_peers(world: World) -> None:
    """They may be waiting for this rank in a collective, which would look like a stall."""
    seen = 0
    with suppress(RuntimeError):  # The store has gone with the lead, and so will the round.
        # A connection serves one call at a time.
        store = world.store.clone()  # type: ignore[attr-defined]
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            slow = outages.longest_call_seconds() > _EXCUSING_CALL_SECONDS
            waiting = slow or outages.longest_wait() is not None
            if waiting or world.local_rank == 0:
                before, seen = seen, store.add(_WAITS, waiting)
                if seen != before:
                    world.channel.send(excused=True)
