"""Looking for files so that only "not found" means absent.

fsspec's `exists`, `isdir`, `walk`, `find` and `glob` take any error for that, and `walk` does so in
subfolders even when told to raise. `info`, `ls` and an object store's own `find` do raise.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

Entries = dict[str, dict[str, Any]]
"""fsspec's details of files and folders, by path."""
Skip = Callable[[str], bool]

WILDCARD = re.compile(r"[*?\[]")


def kind_of(filesystem: Any, path: str) -> str | None:
    """Return `file` or `directory`, seen through a symbolic link; None if there is nothing."""
    try:
        return str(filesystem.info(path)["type"])
    except (FileNotFoundError, NotADirectoryError):
        return None


def inside(filesystem: Any, folder: str) -> Entries:
    try:
        listing = filesystem.ls(folder, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return {each["name"]: each for each in listing if each["name"].rstrip("/") != folder}


def beneath(filesystem: Any, folder: str, skip: Skip, *, with_folders: bool = False) -> Entries:
    """List at any depth, without following links. On a disk, folders to `skip` are not opened."""
    if not isinstance(filesystem, LocalFileSystem):
        found: Entries = filesystem.find(folder, withdirs=with_folders, detail=True)
        return {name: each for name, each in found.items() if name != folder}
    found = inside(filesystem, folder)
    for name in _folders(found, skip):
        found |= beneath(filesystem, name, skip, with_folders=with_folders)
    return {n: each for n, each in found.items() if with_folders or each["type"] != "directory"}


def glob(filesystem: Any, pattern: str, skip: Skip) -> Entries:
    """Return a pattern's matches, opening only the folders that could hold one."""
    on_s3 = "s3" in filesystem.protocol
    if not (on_s3 or isinstance(filesystem, LocalFileSystem)):
        # GCS and the Hub match one listing of their own. s3fs walks, unless the depth is open.
        matched: Entries = filesystem.glob(pattern, detail=True)
        return matched
    parts = pattern.split("/")
    first = next(index for index, part in enumerate(parts) if WILDCARD.search(part))
    folders, found = ["/".join(parts[:first]) or "/"], {}
    for depth in range(first, len(parts)):
        deep, prefix = "**" in parts[depth], WILDCARD.split(parts[depth])[0]
        if deep:
            look = partial(beneath, filesystem, skip=skip, with_folders=True)
        elif on_s3 and prefix:
            look = partial(filesystem.find, prefix=prefix, maxdepth=1, withdirs=True, detail=True)
        else:
            look = partial(inside, filesystem)
        matches = re.compile(glob_translate("/".join(parts if deep else parts[: depth + 1]))).match
        found = {n: each for folder in folders for n, each in look(folder).items() if matches(n)}
        if deep:
            break
        folders = _folders(found, skip)
    return found


def _folders(entries: Entries, skip: Skip) -> list[str]:
    return [
        name for name, each in entries.items() if each["type"] == "directory" and not skip(name)
    ]
