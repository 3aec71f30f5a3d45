"""Put on every job's PYTHONPATH as `sitecustomize`: it paces steps and saves, and marks the time.

One sleep stands in for a GPU's work, and another for a bucket. A smaller round takes longer steps,
and so longer saves.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from statistics import median
from typing import Any

MARKS = Path(__file__).with_name("marks.jsonl")
WORK_SECONDS = 2.0
SAVE_STEPS = 7.2
"""At 8B, on a bucket. benchmarks/README.md has the arithmetic."""
step_seconds: list[float] = []
"""Of this rank's steps so far."""


def mark(what: str, **more: object) -> None:
    line = {"what": what, "time": time.time(), "pod": os.environ["MPTJ_WORKER"], **more}
    with MARKS.open("a") as file:
        file.write(json.dumps(line) + "\n")


def before(owner: type, name: str, action: Callable[..., object]) -> None:
    """The action gets the method's positional arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        action(*args)
        return original(*args, **kwargs)

    setattr(owner, name, method)


def throttle(folder: Any, name: str, *_: object) -> None:
    if folder.uri.startswith("pvc://") and "/checkpoints/" in folder.uri and "shard-" in name:
        time.sleep(SAVE_STEPS * median(step_seconds or [WORK_SECONDS]))


def plant_in_agent() -> None:
    from mptj_trainer.agent.worker import Worker

    before(Worker, "_begin", lambda *_: mark("told"))
    if "plain_worker" not in sys.orig_argv:  # A new Job does not wait for the old one's end.
        before(Worker, "_end", lambda *_: mark("ended"))


def plant_in_trainer() -> None:
    trainer: Any = sys.modules.get("mptj_trainer.training.round")
    if trainer is None or hasattr(trainer, "planted"):
        return
    trainer.planted = True
    stepper = sys.modules["mptj_trainer.step.stepper"].Stepper
    train, take_step = stepper.train, trainer.Loop.step

    def timed_train(*args: Any, **kwargs: Any) -> Any:
        """Only the passes and the update are a step's own time, and nothing else in the loop."""
        began = time.time()
        time.sleep(WORK_SECONDS / int(os.environ["WORLD_SIZE"]))
        result = train(*args, **kwargs)
        step_seconds.append(time.time() - began)
        return result

    def marked_step(loop: Any, step: int, *more: object) -> None:
        first = not step_seconds
        take_step(loop, step, *more)
        if loop.world.is_lead:
            mark("step", step=step, seconds=step_seconds[-1], size=loop.world.size, first=first)

    before(trainer.World, "__init__", lambda *_: mark("started"))
    before(trainer.Round, "__init__", lambda *_: mark("joined", rank=int(os.environ["RANK"])))
    before(trainer.Loop, "run", lambda *_: mark("loaded"))
    before(sys.modules["mptj_trainer.stores.folders"].Folder, "create", throttle)
    stepper.train, trainer.Loop.step = timed_train, marked_step


if __name__ == "sitecustomize":
    # Ranks are forked from a process that has imported the trainer.
    os.register_at_fork(after_in_child=plant_in_trainer)
    if not {"-c", "elastic_worker"} & {*sys.orig_argv}:  # A fork server, and bare torchrun.
        plant_in_agent()
