"""Passing on what the ranks print, and keeping the end of stderr, which alone explains an abort.

Stdout comes this way too, so that a script's `print` can't fail when the reader has gone.
"""

import asyncio
import os
import re
from contextlib import suppress

STDOUT, STDERR = 1, 2
_KEPT_BYTES = 256 * 1024
_UNCAUGHT = re.compile(r"terminate called after throwing.*?what\(\): *([^\n]*)", re.DOTALL)


def redirect(stream: int, pipe_path: str) -> None:
    """Send a stream of this process, and of its later children, to the agent."""
    pipe = os.open(pipe_path, os.O_WRONLY | os.O_NONBLOCK)  # This fails if no agent reads it.
    os.set_blocking(pipe, True)
    os.dup2(pipe, stream)
    os.close(pipe)
    # NCCL's own choice is stdout. It opens this anew, with truncation, which a pipe ignores.
    os.environ.setdefault("NCCL_DEBUG_FILE", "/dev/stderr")


class StreamTail:
    """Passes on to a stream of the agent all that comes through a named pipe, and keeps the end."""

    def __init__(self, stream: int, pipe_path: str) -> None:
        self._stream = stream
        os.mkfifo(pipe_path)
        # Open for writing too, so that it is never at its end, with or without ranks.
        self._pipe = os.open(pipe_path, os.O_RDWR | os.O_NONBLOCK)
        self._kept = b""
        asyncio.get_running_loop().add_reader(self._pipe, self._pass_on)

    @property
    def text(self) -> str:
        return self._kept.decode(errors="replace")

    def uncaught_exception(self) -> str:
        """Return the first line of the C++ exception that ended a process, if one did."""
        self._pass_on()
        found = _UNCAUGHT.search(self.text)
        return found[1] if found else ""

    def close(self) -> None:
        self._pass_on()
        asyncio.get_running_loop().remove_reader(self._pipe)
        os.close(self._pipe)

    def _pass_on(self) -> None:
        with suppress(OSError):  # Nothing has come, or the stream is closed.
            text = os.read(self._pipe, _KEPT_BYTES)
            self._kept = (self._kept + text)[-_KEPT_BYTES:]
            while text:
                text = text[os.write(self._stream, text) :]
