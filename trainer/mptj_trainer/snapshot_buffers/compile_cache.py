"""A pod's compile cache, which is Inductor's folder and Triton's, as a tar archive and back.

The folders are copied because `torch.compiler.save_cache_artifacts` needs a live rank that has
compiled.
"""

import io
import json
import os
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

MAX_BYTES = 2 * 2**30
"""The largest archive."""
_PIECE_BYTES = 2**20
_OVERHEAD_BYTES = 4096
"""More than tar adds to a file."""
_VARIABLES = {"inductor": "TORCHINDUCTOR_CACHE_DIR", "triton": "TRITON_CACHE_DIR"}
_LEFT_OUT = (".", "tmp.", "locks", "__pycache__")
"""How the names of unfinished files and folders begin, and of those that no other pod needs."""
_GRAPHS = "fxgraph"
_KERNEL_INDEX = "__grp__"
"""How the name of Triton's list of a kernel's files begins. The list holds absolute paths."""


@dataclass(frozen=True)
class CompileCache:
    folders: dict[str, Path]
    """The folders, by their names in an archive."""

    @classmethod
    def from_environment(cls) -> Self | None:
        """Return the cache that the pod's agent has named, or None outside a pod."""
        if not all(map(os.environ.get, _VARIABLES.values())):
            return None
        return cls({name: Path(os.environ[each]).absolute() for name, each in _VARIABLES.items()})

    def has_graphs(self) -> bool:
        return any(files for _, files in _walk(self.folders["inductor"] / _GRAPHS))

    def has_cpu_kernels(self) -> bool:
        """Whether Inductor has written C++, which it does for this machine's processor alone."""
        names = (name for _, files in _walk(self.folders["inductor"]) for name in files)
        return any(name.endswith(".cpp") for name in names)

    def pack(self) -> Iterator[bytes]:
        """Yield the archive, a piece at a time."""
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w|") as archive:
            for name, path in self._newest_files():
                data, member = path.read_bytes(), tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
                if buffer.tell() >= _PIECE_BYTES:
                    yield buffer.getvalue()
                    buffer.seek(0)
                    buffer.truncate()
        yield buffer.getvalue()

    def unpack(self, file: IO[bytes]) -> int:
        """Add an archive's files to the cache, and return their bytes.

        No file appears until all are written. Raises ValueError for an archive that `pack` would
        not have made, and OSError if the disk is full.
        """
        with ExitStack() as stack:
            stages = {}
            for name, folder in self.folders.items():
                folder.mkdir(parents=True, exist_ok=True)
                stage = tempfile.TemporaryDirectory(prefix=".", dir=folder)
                stages[name] = Path(stack.enter_context(stage))
            moves, total = [], 0
            for name, relative, data in _members(file):
                staged, final = stages[name] / relative, self.folders[name] / relative
                is_index = final.name.startswith(_KERNEL_INDEX)
                staged.parent.mkdir(parents=True, exist_ok=True)
                total += staged.write_bytes(_moved_index(data, final.parent) if is_index else data)
                moves.append((relative.parts[0] == _GRAPHS, is_index, staged, final))
            # A file that refers to others goes after them, in case the process is killed here.
            for *_, staged, final in sorted(moves):
                final.parent.mkdir(parents=True, exist_ok=True)
                staged.replace(final)
        return total

    def _newest_files(self) -> Iterator[tuple[str, Path]]:
        """Yield the files that fit an archive. A kernel's folder goes whole or not at all."""
        groups = []
        for name, root in self.folders.items():
            for folder, names in _walk(root):
                with suppress(FileNotFoundError):
                    paths = [folder / each for each in names if not (folder / each).is_symlink()]
                    size = sum(path.stat().st_size + _OVERHEAD_BYTES for path in paths)
                    files = [(f"{name}/{path.relative_to(root)}", path) for path in paths]
                    groups.append((folder.stat().st_mtime, size, files))
        room = MAX_BYTES - 2 * tarfile.RECORDSIZE
        for _, size, files in sorted(groups, reverse=True):
            if size <= room:
                room -= size
                yield from files


def _walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(_LEFT_OUT)]
        yield Path(folder), [name for name in files if not name.startswith(_LEFT_OUT)]


def _members(file: IO[bytes]) -> Iterator[tuple[str, Path, bytes]]:
    """Yield each file of an archive: its cache folder's name, its path there, and its bytes."""
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                name, *parts = member.name.split("/")
                is_inside = parts and all(part and not part.startswith(".") for part in parts)
                is_plain = member.type == tarfile.REGTYPE and not member.issparse()
                content = archive.extractfile(member) if is_plain else None
                if not (content and is_inside and name in _VARIABLES):
                    raise ValueError(f"{member.name[:100]!r} is no file of a compile cache")
                yield name, Path(*parts), content.read()
    except tarfile.TarError as error:
        raise ValueError(f"the archive is damaged ({error})") from error


def _moved_index(data: bytes, folder: Path) -> bytes:
    """Rewrite Triton's list of a kernel's files, with their paths in `folder`."""
    match json.loads(data):
        case {"child_paths": dict(paths)}:
            return json.dumps({"child_paths": {n: str(folder / n) for n in paths}}).encode()
    return data
