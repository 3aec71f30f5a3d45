"""Creating and deleting files on a mounted volume, which may be a network's."""

import errno
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from mptj_api.errors import BadInputError

PARTIAL = ".partial"
_OUR_PARTIAL = re.compile(rf"\.[0-9a-f]{{32}}\{PARTIAL}")
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EXDEV)
_NOT_AN_EMPTY_FOLDER = (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY, errno.ENOTDIR, errno.ENOENT)
"""NFS keeps a deleted file, under another name, for as long as somebody has it open."""


@contextmanager
def create(target: Path) -> Iterator[IO[bytes]]:
    with suppress(FileExistsError):  # If a file has that name, opening says so.
        target.parent.mkdir(parents=True)
    partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    file = partial.open("wb")
    try:
        yield file
        file.flush()
        os.fsync(file.fileno())
        file.close()
        _rename(partial, target)
    except BaseException:
        # These must not hide the first error. `discard_unfinished` gets what they leave.
        with suppress(OSError):
            file.close()
        with suppress(OSError):
            partial.unlink()
        raise
    # Some network and FUSE file systems can't sync a folder; their rename is durable already.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _rename(partial: Path, target: Path) -> None:
    try:
        partial.replace(target)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        raise BadInputError(
            f"The volume at {target.parent} can't rename a file ({error.strerror}), like a bucket "
            "that Mountpoint has mounted. Name the bucket itself, as s3:// or gs://, or use "
            "another volume."
        ) from error


def remove_empty_folders(top: Path, deleted: list[str]) -> None:
    """Remove the folders of some deleted files, up to and with `top`, where they are empty."""
    folders = {top, *(top / parent for name in deleted for parent in Path(name).parents)}
    for folder in sorted(folders, reverse=True):
        try:
            folder.rmdir()
        except OSError as error:
            if error.errno not in _NOT_AN_EMPTY_FOLDER:
                raise


def discard_unfinished(path: Path, *, is_folder: bool) -> None:
    """Delete the partial files in a folder, or all beside a file: none bears its target's name."""
    for found in path.rglob(f".*{PARTIAL}") if is_folder else path.parent.glob(f".*{PARTIAL}"):
        if _OUR_PARTIAL.fullmatch(found.name):
            found.unlink(missing_ok=True)
