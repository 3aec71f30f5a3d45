"""A profiler trace of a few steps, for Perfetto or chrome://tracing."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import profile, record_function

from mptj_api.spec.training import ProfileSpec
from mptj_trainer.ranks.world import World
from mptj_trainer.stores.folders import Folder

FOLDER = "profile"


class Profiler:
    """Traces the lead rank. Profiling slows its steps, and changes no result."""

    def __init__(self, spec: ProfileSpec | None, world: World, output: Folder) -> None:
        self._steps = range(0)
        if spec and world.is_lead:
            self._steps = range(spec.first_step, spec.first_step + spec.steps)
        self._world, self._folder = world, output / FOLDER
        self._profile: profile | None = None
        self._first = self._last = 0

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        if number not in self._steps:
            yield
            return
        if self._profile is None:
            self._profile, self._first = profile(record_shapes=True), number
            self._profile.start()
        with record_function(f"step {number}"):
            yield
        self._last = number
        if number + 1 not in self._steps:
            self.finish()

    def finish(self) -> None:
        """Write what has been traced, also if the round ends before the last wanted step."""
        if self._profile is None:
            return
        self._profile.stop()
        name = f"steps-{self._first}-{self._last}.json.gz"
        with tempfile.TemporaryDirectory() as scratch:
            self._profile.export_chrome_trace(str(trace := Path(scratch, name)))
            self._folder.write(name, trace.read_bytes())
        self._profile = None
        self._world.note(f"A profiler trace is in {self._folder.uri}/{name}")
