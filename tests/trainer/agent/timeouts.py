"""Short timeouts that hold only during a planted fault, so that a busy machine trips none."""

import asyncio
import time

from mptj_api.protocol.down import Settings
from mptj_trainer.agent.round.supervisor import Supervisor
from tests.trainer import plants


def lower_while(monkeypatch, marker, **timeouts):
    """Give each round these settings for as long as the file `marker` exists.

    A round's end removes the file, so the next round begins with the spec's timeouts.
    """
    run, running = Supervisor.run, set()

    async def follow(supervisor):
        usual, is_low = Settings.of(supervisor.evidence.spec), False
        while True:
            if marker.exists() != is_low:
                is_low = not is_low
                supervisor.take_settings(usual.but(**timeouts) if is_low else usual)
            await asyncio.sleep(0.01)

    async def run_and_follow(supervisor):
        running.add(following := asyncio.create_task(follow(supervisor)))
        try:
            return await run(supervisor)
        finally:
            following.cancel()
            running.remove(following)
            if not running:
                marker.unlink(missing_ok=True)

    monkeypatch.setattr(Supervisor, "run", run_and_follow)


@plants.plant
def faults_touch(marker):
    plants.around("tests.trainer.plants:_act", lambda act, action: marker.touch() or act(action))


def stall_timeout_at_fault(monkeypatch, folder, seconds):
    """Returns the plant that lowers the stall timeout as a fault of `plants` begins."""
    lower_while(monkeypatch, folder / "faulted", stall_timeout_seconds=seconds)
    return faults_touch(folder / "faulted")


@plants.plant
def pause_in(target, marker, seconds, on_rank, ticks=False):
    """Before the first call, `marker` exists for that long, or until the test removes it."""
    delays = iter([seconds])

    def wrapper(original, *args, **kwargs):
        if plants.rank() == on_rank and (delay := next(delays, 0)):
            marker.touch()
            deadline = time.monotonic() + delay
            while marker.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
                if ticks:
                    kwargs["tick"]()
            marker.unlink(missing_ok=True)
        return original(*args, **kwargs)

    plants.around(target, wrapper)
