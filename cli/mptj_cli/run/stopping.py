"""How `mptj run` is stopped: by signals, which may also end whatever reads its output."""

import asyncio
import io
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_SAME_REQUEST_SECONDS = 1.0
"""`timeout` signals its child and then its whole group, and wrappers pass signals on."""


class StopSignals:
    """Calls `stop` at the first signal, and again if the user insists."""

    def __init__(self, say: Callable[[str], None], stop: Callable[[], None]) -> None:
        self.first = 0
        """The number of the first signal."""
        self._say, self._stop, self._first_at = say, stop, 0.0

    def listen(self) -> None:
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
            asyncio.get_running_loop().add_signal_handler(number, self._hear, number)

    def _hear(self, number: int) -> None:
        if not self.first:
            self.first, self._first_at = number, time.monotonic()
            self._say("Saving a checkpoint; signal again to stop at once.")
            self._stop()
        elif number != signal.SIGHUP and time.monotonic() - self._first_at > _SAME_REQUEST_SECONDS:
            self._say("Stopping now.")
            self._stop()


class _Lossy(io.FileIO):
    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


def outlive_readers() -> None:
    """Drop what can't be printed, as after `tee` has ended or the terminal has gone."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_Lossy(stream.fileno(), "w", closefd=False)),
            stream.encoding,
            stream.errors,
            line_buffering=True,
        )
        for stream in (sys.stdout, sys.stderr)
    )
