"""Running a peer inside the trainer's own ranks, in turns with the trainer's steps.

Whole runs on a virtual machine differ by far more than the few percent that are to be measured.
Steps that are a second apart, in the same processes, meet much the same machine.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from greenlet import getcurrent, greenlet

from benchmarks.gauges import Original
from benchmarks.product import train
from benchmarks.workload import Workload
from tests.trainer.plants import STEP, around, plant, record

TURN_STEPS = 3
"""The first step of a turn is not timed: the other side's caches and background work slow it."""
_WARM_UP_TURNS = 2
_PACE = "mptj_trainer.output.snapshots.pace:Pace"


def beside_peer(
    workload: Workload, peer: str, turns: int, *gauges: Any
) -> tuple[list[float], list[float]]:
    """The mean seconds of a step in each of our turns, and in the peer's turn that followed it."""
    steps = (_WARM_UP_TURNS + turns) * TURN_STEPS + 1
    workload = replace(workload, steps=steps)
    run = train(
        workload,
        lambda folder: _peer_in_turns(folder, peer, workload),
        *gauges,
        timeout_seconds=600 + 10 * steps,
    )
    return run.readings["ours"][_WARM_UP_TURNS:], run.readings["theirs"][_WARM_UP_TURNS:]


@plant
def _peer_in_turns(folder: Path, name: str, workload: Workload) -> None:
    """A step of ours lasts until the next begins, so it includes logging and snapshots."""
    our_starts: list[float] = []
    peer_seconds = 0.0

    # A coroutine, since Trainer owns its loop. A thread would have a malloc arena of its own.
    @greenlet
    def peer() -> None:
        loop: Callable[..., object] = getattr(import_module("benchmarks.peers"), name)
        loop(workload, after_step=getcurrent().parent.switch)

    def peer_step() -> float:
        peer.switch()
        return time.perf_counter()

    def step(original: Original, *args: Any) -> None:
        nonlocal peer_seconds
        if len(our_starts) == TURN_STEPS:
            began = time.perf_counter()
            ends = [peer_step() for _ in range(TURN_STEPS)]
            record(folder, ["ours", (began - our_starts[1]) / (TURN_STEPS - 1)])
            record(folder, ["theirs", (ends[-1] - ends[0]) / (TURN_STEPS - 1)])
            peer_seconds += time.perf_counter() - began
            our_starts.clear()
        our_starts.append(time.perf_counter())
        original(*args)

    around(STEP, step)
    # Snapshots get a share of the training time, of which the peer's is no part.
    around(f"{_PACE}.begin", lambda original, pace, now: original(pace, now - peer_seconds))
    around(
        f"{_PACE}.steps_to_wait",
        lambda original, pace, step, now, **more: original(pace, step, now - peer_seconds, **more),
    )
