"""Folders on a disk or in an object store, behind the few operations that both can do safely."""

import posixpath
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol, Self, TypeVar, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem

from mptj_api import uris
from mptj_trainer.stores import failures, outages
from mptj_trainer.stores.backends import disks, gcs, listings, s3_upload
from mptj_trainer.stores.streams import WatchedWriter

_Result = TypeVar("_Result")


def locate(uri: str) -> tuple[Any, str]:
    """The fsspec file system of a URI, and the path within it."""
    if claim := uris.split_claim(uri):
        uri = posixpath.join(uris.mount_path(claim[0]), claim[1])
    if not uris.scheme(uri):
        return LocalFileSystem(), str(Path(uri).expanduser().absolute())
    # Other workers write here too, so a remembered listing would be wrong.
    options = {} if uris.scheme(uri) == "hf" else {"use_listings_cache": False}
    filesystem, path = fsspec.core.url_to_fs(uri, **options)
    if "gs" in filesystem.protocol:
        gcs.note_client(filesystem)
    return filesystem, path


class Readable(Protocol):
    """Files to read by ranges of bytes: a folder, or a snapshot in the workers' memory."""

    @property
    def uri(self) -> str: ...

    def size(self, name: str) -> int: ...

    def read(
        self, name: str, start: int | None = None, end: int | None = None
    ) -> bytes | memoryview: ...


@dataclass(frozen=True)
class Folder:
    """A folder whose files appear whole or not at all. There is no rename and no append.

    In a rank, every operation but `create` waits for storage that is away.
    """

    uri: str
    filesystem: Any
    path: str
    guard: Callable[[], None] | None = field(default=None, compare=False)
    """Called before each try at a change, and before "not found" is believed."""

    @classmethod
    def at(cls, uri: str) -> Self:
        filesystem, path = locate(uri)
        return cls(uri.rstrip("/"), filesystem, path.rstrip("/"))

    def __truediv__(self, name: str) -> Self:
        return replace(self, uri=f"{self.uri}/{name}", path=f"{self.path}/{name}")

    @property
    def local_path(self) -> Path | None:
        """The folder's path if it is on a mounted disk."""
        return Path(self.path) if isinstance(self.filesystem, LocalFileSystem) else None

    def exists(self, name: str) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            self._look(name, self.filesystem.info)
            return True
        return False

    def size(self, name: str) -> int:
        return int(self._look(name, self.filesystem.size))

    def names(self) -> list[str]:
        """The files and folders directly inside, sorted; none if the folder does not exist."""
        try:
            listed = self._look("", lambda _: self.filesystem.ls(self.path, detail=False))
        except FileNotFoundError:
            return []
        paths = (path.rstrip("/") for path in listed)
        inside = (path for path in paths if path != self.path and not path.endswith(disks.PARTIAL))
        return sorted(map(posixpath.basename, inside))

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """A file, or the bytes from `start` up to `end`."""
        if start is not None and start == end:
            return b""

        def read_range(path: str) -> bytes:
            try:
                return cast(bytes, self.filesystem.cat_file(path, start=start, end=end))
            except Exception as error:
                if not failures.is_past_the_end(error):
                    raise
                return b""

        return self._look(name, read_range)

    def write(self, name: str, data: bytes) -> None:
        self.stream(name, lambda file: file.write(data), len(data))

    def stream(
        self, name: str, fill: Callable[[IO[bytes]], _Result], about_bytes: int = 0
    ) -> _Result:
        """Create a file, and return `fill(file)`. After an outage, `fill` begins a new file."""

        def attempt() -> _Result:
            with self.create(name, about_bytes) as file:
                return fill(file)

        return outages.patiently(attempt)

    @contextmanager
    def create(self, name: str, about_bytes: int = 0) -> Iterator[IO[bytes]]:
        """Stream a file that appears, durably, only if the block ends without an error.

        Put the block inside `outages.patiently`. S3 must be told about how large the file will
        be, if that is hundreds of gigabytes.
        """
        uri = f"{self.uri}/{name}"
        if self.local_path:
            self.check()  # Or a folder that is away would be made anew, empty.
        unfinished = ExitStack()
        with outages.watched(uri, writing=True):
            if self.local_path:
                file = unfinished.enter_context(disks.create(self.local_path / name))
            else:
                file = unfinished.enter_context(self._upload(name, about_bytes))
        try:
            yield cast(IO[bytes], WatchedWriter(uri, file))
            self.check()
        except BaseException as error:
            with outages.watched(uri, writing=True):  # Cleaning up may hang too.
                unfinished.__exit__(type(error), error, error.__traceback__)
            raise
        with outages.watched(uri, writing=True):
            unfinished.close()

    def remove(self, name: str) -> None:
        """Delete a file, if it is there. Nothing deletes a folder: a user may have added to it."""

        def remove() -> None:
            if listings.kind_of(self.filesystem, f"{self.path}/{name}") == "file":
                self._remove([name])

        self._change(name, remove)

    def remove_with_folder(self, names: Iterable[str]) -> None:
        """Delete these files, and then each folder up to this one that they leave empty."""
        files = list(names)

        def remove() -> None:
            self._remove(files)
            if self.local_path:
                disks.remove_empty_folders(self.local_path, files)

        self._change("", remove)

    def move(self, name: str, target: str) -> None:
        """Give a file another path within this folder. On a bucket that is a copy."""
        old, new = f"{self.path}/{name}", f"{self.path}/{target}"

        def move() -> None:
            if listings.kind_of(self.filesystem, old) is None:
                return  # An earlier try has moved it.
            if self.local_path:
                Path(new).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(old, new)
            else:
                self.filesystem.cp_file(old, new)
                self._remove([name])

        self._change(name, move)

    def contains(self, other: "Folder") -> bool:
        """Whether the other is this folder or lies beneath it, also through symbolic links."""
        if self.local_path and other.local_path:
            return other.local_path.resolve().is_relative_to(self.local_path.resolve())
        return f"{other.uri}/".startswith(f"{self.uri}/")

    def discard_unfinished(self, name: str) -> None:
        """Free what killed writers left of a file, or beneath a name that ends in a slash.

        An empty name is this folder.
        It is tried once: such leavings cost money and harm nothing, and a key may lack the right.
        """
        self.check()
        with suppress(Exception), outages.watched(f"{self.uri}/{name}"):
            if self.local_path:
                disks.discard_unfinished(self.local_path / name, is_folder=name[-1:] in ("", "/"))
            elif "s3" in self.filesystem.protocol:
                s3_upload.abort_unfinished(self.filesystem, f"{self.path}/{name}")

    def check(self) -> None:
        if self.guard:
            self.guard()

    def _change(self, name: str, change: Callable[[], None]) -> None:
        def attempt() -> None:
            self.check()
            with outages.watched(f"{self.uri}/{name}", writing=True):
                change()

        outages.patiently(attempt)

    def _look(self, name: str, call: Callable[[str], _Result]) -> _Result:
        ask = partial(outages.ask, f"{self.uri}/{name}", partial(call, f"{self.path}/{name}"))
        if self.guard:
            with suppress(FileNotFoundError):
                return ask()
            self.guard()  # The whole folder may be away.
        return ask()

    @contextmanager
    def _upload(self, name: str, about_bytes: int) -> Iterator[Any]:
        path = f"{self.path}/{name}"
        upload: Any
        if "s3" in self.filesystem.protocol:
            upload = s3_upload.S3Upload(self.filesystem, path, about_bytes)
        elif "gs" in self.filesystem.protocol:
            upload = gcs.GcsUpload(self.filesystem, path)
        else:
            upload = self.filesystem.open(path, "wb", autocommit=False)
        try:
            yield upload
            upload.close()
            upload.commit()
        except BaseException as error:
            try:
                upload.discard()
            except Exception as second:
                error.add_note(f"Its unfinished upload could not be removed: {second}")
            raise

    def _remove(self, names: list[str]) -> None:
        """Not by fsspec's `rm`, which reads a path as a pattern, and any error as "not there"."""
        paths = [f"{self.path}/{name}" for name in names]
        if "s3" in self.filesystem.protocol:
            with suppress(FileNotFoundError):
                s3_upload.remove(self.filesystem, paths)
            return
        for path in paths:
            with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
                self.filesystem.rm_file(path)
