"""A rank's line to its agent: events go up a Unix socket as JSON lines, and requests come down."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from mptj_api import secrets
from mptj_api.protocol.bounds import SafeText
from mptj_api.protocol.down import Assignment, Roster, Settings
from mptj_api.protocol.figures import Progress, Saved, Setup
from mptj_api.protocol.up import Activity, Ending, StorageWait, SuspectStep
from mptj_api.wire import Record
from mptj_trainer.ranks import strays
from mptj_trainer.snapshot_buffers.buffers import SnapshotBuffers
from mptj_trainer.snapshot_buffers.holders import Whereabouts

LAUNCHER = -1
"""The `rank` of events from torchrun itself."""
STOP = b"stop\n"
HAND_OVER = b"hand over\n"
"""Stop, with a snapshot in place of a checkpoint."""
LEAVE = b"leave\n"
"""Stop, with a snapshot if some other worker stays, and otherwise with a checkpoint."""
TELL_STACK = b"tell stack\n"
_SETTINGS = b"settings "
NEWCOMERS_KEY = "newcomers"
"""In the lead's store: the places of the workers that have yet to pass the preflight."""
HEARTBEAT_SECONDS = 0.5
_TICK_SECONDS = 0.1
MAX_EVENT_BYTES = 2**20
_SHOWN_CHARACTERS = 32_000


class Launch(Record):
    """All that a round's processes on one worker are told."""

    assignment: Assignment
    roster: Roster
    entry: str
    """The file that each rank runs or, with `to_store`, the `module:function` that stores."""
    socket_path: str = ""
    """The agent's socket, which `write_in` names."""
    buffers: SnapshotBuffers | None = None
    to_store: Whereabouts | None = None
    """A snapshot to write to storage, in place of a round."""
    needs_preflight: bool = False
    """This pod has yet to pass the preflight, so it asks all ranks for one."""
    preflight_seconds: float | None = None
    """This pod's time for the preflight's product, if it has passed."""
    early_seconds: float | None = None
    """The pod's time for the product before any round, with no peer to compare it with."""

    @property
    def round_secret(self) -> str:
        """What seals the round's values in the store. All its workers know it before they meet."""
        return f"{self.assignment.uid} {self.roster.round}"

    def write_in(self, folder: Path) -> tuple[Self, Path]:
        """Write the launch to a file in `folder`, with its socket there too. Return both."""
        launch, file = self.but(socket_path=str(folder / "agent")), folder / "launch.json"
        file.write_text(launch.to_json())
        return launch, file

    def pipe_path(self, stream: int) -> str:
        """Return the pipe through which the agent takes in a stream, by its file descriptor."""
        return f"{self.socket_path}-stream-{stream}"

    def recorder_path(self, rank: int) -> str:
        """Return the socket at which a rank serves its count of collectives."""
        return f"{self.socket_path}-{rank}"


class RankEvent(Record):
    """News from a rank. With nothing but `rank` it is a heartbeat, which is not work."""

    rank: int
    worked: bool = False
    excused: bool = False
    """Some rank of the round waits for storage, so a lack of work is no stall."""
    storage: StorageWait | None = None
    """This rank's longest wait for storage. A wait of 0 seconds says that storage is back."""
    activity: Activity | None = None
    setup: Setup | None = None
    pass_seconds: float | None = None
    """The plan's estimate of the time of one pass."""
    warming_up: bool | None = None
    """Whether the rank is in code that has not yet run to its end in this round."""
    step: int | None = None
    progress: Progress | None = None
    checkpoint: Saved | None = None
    only_found: bool = False
    """An earlier round saved `checkpoint`."""
    snapshot: Saved | None = None
    snapshot_trouble: SafeText | None = None
    note: SafeText | None = None
    warning: SafeText | None = None
    suspect: SuspectStep | None = None
    preflight_seconds: float | None = None
    """The worker has passed the preflight, and this is its time for the product."""
    ending: Ending | None = None
    traceback: str | None = None
    """The traceback of the error behind `ending` or, with no ending, the rank's stack."""
    claimed: bool | None = None
    """Whether the output folder is this round's."""


def without_secrets(text: str) -> str:
    return secrets.hide(text, os.environ)


def end_of(text: str) -> str:
    """Return the end of a text, for a log. Secrets are hidden first, as the cut could split one."""
    text = without_secrets(text[-2 * _SHOWN_CHARACTERS :].encode(errors="replace").decode())
    return text if len(text) <= _SHOWN_CHARACTERS else "..." + text[3 - _SHOWN_CHARACTERS :]


def settings_line(settings: Settings) -> bytes:
    return _SETTINGS + settings.to_json().encode() + b"\n"


class Channel:
    """A rank's end of the socket. It is safe to use from several threads."""

    def __init__(self, path: str, rank: int) -> None:
        self.stop_requested = False
        self.settings: Settings | None = None
        """The latest settings, if they changed after the launch. Other workers' may differ."""
        self._requests: set[bytes] = set()
        self._rank, self._thread = rank, threading.get_ident()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._lock = threading.Lock()
        self._last_tick = 0.0
        self.send()
        threading.Thread(target=self._listen, daemon=True).start()
        if rank != LAUNCHER:
            threading.Thread(target=self._beat, daemon=True).start()

    @property
    def must_checkpoint(self) -> bool:
        return self.stop_requested and (STOP in self._requests or not self._requests)

    @property
    def leaving(self) -> bool:
        return LEAVE in self._requests

    def fileno(self) -> int:
        return self._socket.fileno()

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
            for line in self._socket.makefile("rb"):
                self._take(line)
        # Ranks that outlived their agent would hold GPUs, and write beside their successors.
        strays.kill(os.getpgrp())
        os.killpg(0, signal.SIGKILL)

    def _take(self, line: bytes) -> None:
        if line.startswith(_SETTINGS) and line.endswith(b"\n"):
            self.settings = Settings.model_validate_json(line.removeprefix(_SETTINGS))
        elif line == TELL_STACK:
            frame = sys._current_frames().get(self._thread)
            self.send(traceback=end_of("".join(traceback.format_stack(frame))))
        else:
            self._requests.add(line)
            self.stop_requested = True

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self.send()
