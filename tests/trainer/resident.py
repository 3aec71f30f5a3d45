"""How much host memory a piece of work takes, measured in a process of its own."""

import multiprocessing
import re
from pathlib import Path


def fresh_process():
    """A pool of one, for `apply`. It has none of this process's CUDA, threads or freed memory."""
    return multiprocessing.get_context("spawn").Pool(1)


def _peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth_during(work, *args):
    """The most bytes by which this process's resident memory grows during a call."""
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before = _peak_bytes()
    work(*args)
    return _peak_bytes() - before
