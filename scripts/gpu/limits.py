"""Running commands until a deadline, and leaving none of their processes behind."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tests.cluster.machine.processes import children

_PR_SET_CHILD_SUBREAPER = 36
_ENDING_SECONDS = 5


def status_by(deadline: float, process: subprocess.Popen[bytes]) -> int | None:
    """Its exit status, or None if it had to be killed."""
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        process.kill()
        return None


@contextmanager
def ending_descendants() -> Iterator[None]:
    """Ranks have sessions of their own, and one that hangs would keep its hold on the GPU."""
    # Orphans now become this process's children, so each generation is found in its turn.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        deadline = time.monotonic() + _ENDING_SECONDS  # One that is stuck in a driver never ends.
        while (pids := children(os.getpid())) and time.monotonic() < deadline:
            for pid in pids:
                with suppress(ProcessLookupError, ChildProcessError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, os.WNOHANG)
