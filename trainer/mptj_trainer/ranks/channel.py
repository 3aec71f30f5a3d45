"""A rank's line to its agent: events go up a Unix socket as JSON lines, and `stop` comes down."""

import os
import signal
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from mptj_api import secrets
from mptj_api.protocol import Activity, Assignment, Ending, Progress, Roster, SafeText, Saved, Setup
from mptj_api.wire import Record

LAUNCHER = -1
"""The `rank` of events from torchrun itself."""
STOP = b"stop\n"
HEARTBEAT_SECONDS = 0.5
_TICK_SECONDS = 0.1


class Launch(Record):
    """All that a round's processes on one worker are told."""

    assignment: Assignment
    roster: Roster
    socket_path: str

    @property
    def stderr_path(self) -> str:
        return f"{self.socket_path}-stderr"

    def recorder_path(self, rank: int) -> str:
        """Where a rank serves its count of collectives."""
        return f"{self.socket_path}-{rank}"


class RankEvent(Record):
    """News from a rank. With nothing but `rank` it is a heartbeat, which is not work."""

    rank: int
    worked: bool = False
    activity: Activity | None = None
    setup: Setup | None = None
    warming_up: bool | None = None
    """Whether the rank is in code that has not yet run to its end in this round."""
    step: int | None = None
    progress: Progress | None = None
    checkpoint: Saved | None = None
    note: SafeText | None = None
    warning: SafeText | None = None
    ending: Ending | None = None


def without_secrets(text: str) -> str:
    return secrets.hide(text, os.environ)


class Channel:
    """The rank's end. Safe to use from several threads."""

    def __init__(self, path: str, rank: int) -> None:
        self.stop_requested = False
        self._rank = rank
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._lock = threading.Lock()
        self._last_tick = 0.0
        self.send()
        threading.Thread(target=self._listen, daemon=True).start()
        if rank != LAUNCHER:
            threading.Thread(target=self._beat, daemon=True).start()

    def send(self, **fields: Any) -> None:
        line = RankEvent(rank=self._rank, **fields).model_dump_json(exclude_defaults=True) + "\n"
        with self._lock, suppress(OSError):  # If the agent is gone, `_listen` ends the process.
            self._socket.sendall(line.encode())

    def tick(self) -> None:
        """Say that some work got done. Cheap enough to call for every small piece."""
        if (now := time.monotonic()) - self._last_tick >= _TICK_SECONDS:
            self._last_tick = now
            self.send(worked=True)

    def begin(self, activity: Activity) -> None:
        self.send(activity=activity, worked=True)

    def note(self, text: str) -> None:
        self.send(note=without_secrets(text))

    def warn(self, text: str) -> None:
        self.send(warning=without_secrets(text))

    def _listen(self) -> None:
        with suppress(OSError):
            while self._socket.recv(len(STOP)):
                self.stop_requested = True
        # Ranks that outlived their agent would hold GPUs, and write beside their successors.
        os.killpg(0, signal.SIGKILL)

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self.send()
