"""Put on both jobs' PYTHONPATH as `sitecustomize`: it paces the steps, and marks the time.

The sleep stands in for a GPU's work. The workers share it, so a smaller round takes longer steps.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

MARKS = Path(__file__).with_name("marks.jsonl")
WORK_SECONDS = 1.0


def mark(what: str, **more: object) -> None:
    line = {"what": what, "time": time.time(), "pod": os.environ["MPTJ_WORKER"], **more}
    with MARKS.open("a") as file:
        file.write(json.dumps(line) + "\n")


def before(owner: type, name: str, action: Callable[[], object]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    setattr(owner, name, method)


def plant_in_agent() -> None:
    from mptj_trainer.agent.worker import Worker

    before(Worker, "_begin", lambda: mark("told"))
    before(Worker, "_end", lambda: mark("ended"))


def plant_in_launcher() -> None:
    trainer: Any = sys.modules.get("mptj_trainer.training.round")
    if trainer is None or hasattr(trainer, "planted"):
        return
    trainer.planted = True
    stepper, take_step = sys.modules["mptj_trainer.training.step"].Stepper, trainer.Loop._step

    def timed_step(loop: Any, step: int, share: object) -> None:
        began, world = time.time(), loop._world
        take_step(loop, step, share)
        if world.is_lead:
            first = step == loop._parts.setup.resumed_from_step + 1
            mark("step", step=step, seconds=time.time() - began, size=world.size, first=first)

    before(trainer.World, "__init__", lambda: mark("started"))
    before(trainer.Round, "__init__", lambda: mark("joined", rank=int(os.environ["RANK"])))
    before(trainer.Loop, "run", lambda: mark("loaded"))
    before(stepper, "train", lambda: time.sleep(WORK_SECONDS / int(os.environ["WORLD_SIZE"])))
    trainer.Loop._step = timed_step


if __name__ == "sitecustomize":
    if "-c" in sys.orig_argv:  # The fork server, which imports the trainer before it forks.
        os.register_at_fork(after_in_child=plant_in_launcher)
    else:
        plant_in_agent()
