"""Put on the workers' PYTHONPATH as `sitecustomize`, so that it reaches into real pods.

It paces the steps, so that a job outlasts all that a test does to it, notes the samples of each
step and the libraries in use, and gives progress the two figures that only a GPU has.
The test of an upgrade also loads it into the last release's image.
"""

import json
import os
import sys
import time
import uuid
from pathlib import Path
from pkgutil import resolve_name

HERE = Path(__file__).parent
PACE_SECONDS = 0.25


def plant():
    module = sys.modules.get("mptj_trainer.training.round")
    if module is None or hasattr(module, "planted"):
        return
    module.planted = True
    if reporting := sys.modules.get("mptj_trainer.loop.reporting"):
        step_name, reporter = "step", reporting.Reporting
    else:  # The last release's loop does both.
        step_name, reporter = "_step", module.Loop
    step, progress = getattr(module.Loop, step_name), reporter._progress
    name = uuid.uuid4().hex

    def paced_step(loop, number, share):
        if not (HERE / "hurry").exists():
            time.sleep(PACE_SECONDS)
        step(loop, number, share)
        pairs = zip(share.inputs.flatten(0, 1), share.targets.flatten(0, 1), strict=True)
        rows = [inputs.tolist() for inputs, targets in pairs if (targets != -100).any()]
        with (HERE / f"rank-{name}.jsonl").open("a") as file:
            file.write("".join(json.dumps([number, row]) + "\n" for row in rows))
        if not (maps := HERE / f"maps-{name}").exists():
            maps.write_text(Path("/proc/self/maps").read_text())
        (HERE / "library-path").write_text(os.environ.get("LD_LIBRARY_PATH", ""))

    def with_gpu_figures(*arguments):
        return progress(*arguments).but(mfu=0.5, gpu_memory_peak_bytes=2**30)

    setattr(module.Loop, step_name, paced_step)
    reporter._progress = with_gpu_figures
    if fault := os.environ.get("PLANTED_FAULT"):
        resolve_name(fault)()


# Each round's launcher is forked from a process that has imported the trainer.
os.register_at_fork(after_in_child=plant)
