"""Giving a mapping its pages now, and not one fault at a time when it is first used."""

import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress

_MADV_POPULATE_WRITE = 23
"""Known to Linux from 5.14 on."""
_BYTES_A_CALL = 16 * 2**20
"""A call holds a lock that the process's other threads need in order to allocate."""

# Unlike `mmap.madvise`, a call through ctypes lets other Python threads run.
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def new_pages(size: int) -> mmap.mmap:
    """Return memory of this process alone, with every page touched."""
    touch(pages := mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    return pages


def touch(pages: mmap.mmap, reserve: Callable[[], None] = lambda: None) -> None:
    """Make every page of a mapping exist, as a write would, and change no byte.

    Huge pages are used where the kernel allows. A private mapping of a file gets a copy of each.
    Where the pages must really be written, `reserve` is called first, to raise if there are none.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # The kernel was built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
    first = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    end = first + len(pages)
    parts = [(at, min(_BYTES_A_CALL, end - at)) for at in range(first, end, _BYTES_A_CALL)]
    if all(_populate(address, size) for address, size in parts):
        return
    reserve()
    scratch = ctypes.create_string_buffer(_BYTES_A_CALL)
    for address, size in parts:
        ctypes.memmove(scratch, address, size)
        ctypes.memmove(address, scratch, size)


def _populate(address: int, size: int) -> bool:
    """Have the kernel fault the pages in. Return False if it has no such call."""
    if sys.platform != "linux":
        return False
    if not _madvise(address, size, _MADV_POPULATE_WRITE):
        return True
    if (code := ctypes.get_errno()) == errno.EINVAL:
        return False
    raise MemoryError(f"the kernel gives no more pages: {os.strerror(code)}")
