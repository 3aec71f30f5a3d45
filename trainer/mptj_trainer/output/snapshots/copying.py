"""A copy to the host that runs beside the next step, whose update waits for it."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from mptj_trainer.ranks import nccl

_LOOK_SECONDS = 0.002


class SideCopy:
    """Make it on the training thread. On a GPU the device waits, and never that thread."""

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None) -> None:
        self._device, self._stream = device, stream
        self._issued = threading.Event()
        self._ready: Any = stream and torch.cuda.current_stream().record_event()
        self._done: Any = None
        self._needed: Any = None

    def run(self, copy: Callable[[], None]) -> None:
        """On another thread. Returns when the values have arrived, if they can be trusted."""
        try:
            if self._stream is None:
                copy()
                return
            torch.cuda.set_device(self._device)  # This thread's own would be GPU 0.
            self._stream.wait_event(self._ready)
            with torch.cuda.stream(self._stream):
                copy()
            self._done = self._stream.record_event(torch.cuda.Event(enable_timing=True))
        finally:
            self._issued.set()
        while not self._done.query():
            time.sleep(_LOOK_SECONDS)
        nccl.raise_if_failed(self._device)

    def give_up(self) -> None:
        """Unless `run` has been called, let the update go ahead with no copy."""
        self._issued.set()

    def before_update(self) -> None:
        self._issued.wait()
        if self._done and not self._needed:
            stream = torch.cuda.current_stream()
            self._needed = stream.record_event(torch.cuda.Event(enable_timing=True))
            stream.wait_event(self._done)

    def device_wait_seconds(self) -> float | None:
        """For how long the GPU stood still for the copy. None until it has come so far."""
        if self._needed is None:
            return 0
        if not (self._needed.query() and self._done.query()):
            return None
        return max(float(self._needed.elapsed_time(self._done)) / 1000, 0)
