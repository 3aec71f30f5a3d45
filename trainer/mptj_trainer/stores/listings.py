"""Looking for files so that only "not found" means absent.

fsspec's `exists`, `isdir`, `walk`, `find` and `glob` take any error for that, and `walk` does so in
subfolders even when told to raise. These use only `info` and `ls`, which raise.
"""

import re
from collections.abc import Callable
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

Entries = dict[str, dict[str, Any]]
"""fsspec's details of files and folders, by path."""
Skip = Callable[[str], bool]

WILDCARD = re.compile(r"[*?\[]")


def kind_of(filesystem: Any, path: str) -> str | None:
    """`file` or `directory`, seen through a symbolic link; None if there is nothing."""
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


def beneath(filesystem: Any, folder: str, skip: Skip) -> Entries:
    """At any depth, without following links. On a disk, folders to `skip` are not opened."""
    if not isinstance(filesystem, LocalFileSystem):
        # Object stores override `find` with one flat listing, which does raise.
        found: Entries = filesystem.find(folder, withdirs=True, detail=True)
        return {name: each for name, each in found.items() if name != folder}
    found = inside(filesystem, folder)
    for name in _folders(found, skip):
        found |= beneath(filesystem, name, skip)
    return found


def glob(filesystem: Any, pattern: str, skip: Skip) -> Entries:
    """It opens only the folders that could hold a match."""
    parts = pattern.split("/")
    first = next(index for index, part in enumerate(parts) if WILDCARD.search(part))
    folders, found = ["/".join(parts[:first]) or "/"], {}
    for depth in range(first, len(parts)):
        deep = "**" in parts[depth]
        matches = re.compile(glob_translate("/".join(parts if deep else parts[: depth + 1]))).match
        listings = (
            beneath(filesystem, f, skip) if deep else inside(filesystem, f) for f in folders
        )
        found = {name: each for some in listings for name, each in some.items() if matches(name)}
        if deep:
            break
        folders = _folders(found, skip)
    return found


def _folders(entries: Entries, skip: Skip) -> list[str]:
    return [
        name for name, each in entries.items() if each["type"] == "directory" and not skip(name)
    ]
