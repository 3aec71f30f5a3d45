"""Folders on a disk or in an object store, behind the few operations that both can do safely."""

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from mptj_api import uris
from mptj_trainer.stores import listings
from mptj_trainer.stores.s3_upload import S3Upload

_PARTIAL = ".partial"


def locate(uri: str) -> tuple[Any, str]:
    """The fsspec file system of a URI, and the path within it."""
    if claim := uris.split_claim(uri):
        uri = posixpath.join(uris.mount_path(claim[0]), claim[1])
    if not uris.scheme(uri):
        return LocalFileSystem(), str(Path(uri).expanduser().absolute())
    # Other workers write here too, so a remembered listing would be wrong.
    options = {} if uris.scheme(uri) == "hf" else {"use_listings_cache": False}
    filesystem, path = fsspec.core.url_to_fs(uri, **options)
    return filesystem, path


@dataclass(frozen=True)
class Folder:
    """A folder whose files appear whole or not at all. There is no rename and no append."""

    uri: str
    filesystem: Any
    path: str

    @classmethod
    def at(cls, uri: str) -> Self:
        filesystem, path = locate(uri)
        return cls(uri.rstrip("/"), filesystem, path.rstrip("/"))

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.uri}/{name}", self.filesystem, f"{self.path}/{name}")

    @property
    def local_path(self) -> Path | None:
        """The folder's path if it is on a mounted disk."""
        return Path(self.path) if isinstance(self.filesystem, LocalFileSystem) else None

    def exists(self, name: str) -> bool:
        return listings.kind_of(self.filesystem, f"{self.path}/{name}") is not None

    def size(self, name: str) -> int:
        return int(self.filesystem.size(f"{self.path}/{name}"))

    def names(self) -> list[str]:
        """The files and folders directly inside, sorted; none if the folder does not exist."""
        try:
            paths = [path.rstrip("/") for path in self.filesystem.ls(self.path, detail=False)]
        except FileNotFoundError:
            return []
        inside = (path for path in paths if path != self.path and not path.endswith(_PARTIAL))
        return sorted(map(posixpath.basename, inside))

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """A file, or the bytes from `start` up to `end`."""
        if start is not None and start == end:
            return b""
        data: bytes = self.filesystem.cat_file(f"{self.path}/{name}", start=start, end=end)
        return data

    def write(self, name: str, data: bytes) -> None:
        with self.create(name, len(data)) as file:
            file.write(data)

    @contextmanager
    def create(self, name: str, about_bytes: int = 0) -> Iterator[IO[bytes]]:
        """Stream a file that appears, durably, only if the block ends without an error.

        S3 must be told about how large it will be, if that is hundreds of gigabytes.
        """
        if self.local_path:
            with _create_on_disk(self.local_path / name) as file:
                yield file
            return
        path = f"{self.path}/{name}"
        upload: Any = (
            S3Upload(self.filesystem, path, about_bytes)
            if "s3" in self.filesystem.protocol
            else self.filesystem.open(path, "wb", autocommit=False)
        )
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

    def remove(self, name: str) -> None:
        """Delete a file or a whole folder, if it is there."""
        with suppress(FileNotFoundError):
            self.filesystem.rm(f"{self.path}/{name}", recursive=True)


@contextmanager
def _create_on_disk(target: Path) -> Iterator[IO[bytes]]:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    # Some network and FUSE file systems can't sync a folder; their rename is durable already.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
