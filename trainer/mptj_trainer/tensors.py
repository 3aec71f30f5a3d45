"""Tensors by ranges of rows: a rank's slices of them, and safetensors files in any folder.

The safetensors library needs a local path or a whole file in memory, and holds the GIL while it
writes. This streams to object stores, beside training, and reads one shard with one byte range.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch

from mptj_trainer.storage import Folder

READERS = 8
"""Reads in flight at once, which hides an object store's latency."""

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000
_CHUNK_BYTES = 16 * 2**20


class UnreadableFileError(Exception):
    """A file is not the safetensors file that it should be."""


def shard_rows(rows: int, index: int, shards: int) -> range:
    """The rows that FSDP gives to one of some shards. The last shards may be short or empty."""
    each = math.ceil(rows / shards)
    return range(min(index * each, rows), min((index + 1) * each, rows))


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


@dataclass(frozen=True)
class Slice:
    """The rows of a larger tensor that this rank holds. Writing to `local` changes the model."""

    local: torch.Tensor
    rows: range
    shape: tuple[int, ...]

    def part(self, rows: range) -> torch.Tensor:
        """Some of the local rows, by their numbers in the whole tensor."""
        start = rows.start - self.rows.start
        return self.local[start : start + len(rows)]


def _chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A tensor's bytes. Those on a device come to the host a little at a time."""
    if tensor.numel():
        for chunk in tensor.reshape(-1).view(torch.uint8).split(_CHUNK_BYTES):
            yield chunk.cpu().numpy().data


def checksum(tensor: torch.Tensor) -> int:
    crc = 0
    for chunk in _chunks(tensor):
        crc = zlib.crc32(chunk, crc)
    return crc


def write_tensors(
    file: IO[bytes],
    tensors: Mapping[str, torch.Tensor],
    metadata: Mapping[str, str],
    tick: Callable[[], None],
) -> int:
    """Write tensors as safetensors, and return the checksum of the header."""
    header: dict[str, Any] = {_METADATA: dict(metadata)}
    end = 0
    widest_first = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # Aligned.
    for name, tensor in widest_first:
        start, end = end, end + tensor.nbytes
        dtype = _DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % _LENGTH_BYTES)
    file.write(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded)
    for _, tensor in widest_first:
        for chunk in _chunks(tensor):
            file.write(chunk)
            tick()
    return zlib.crc32(encoded)


class TensorFile:
    """A safetensors file, of which only the header has been read."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.name = name
        self._folder = folder
        self._size = folder.size(name)
        length = int.from_bytes(folder.read(name, 0, min(_LENGTH_BYTES, self._size)), "little")
        self._data_start = _LENGTH_BYTES + length
        if length > _MAX_HEADER_BYTES or self._data_start > self._size:
            raise UnreadableFileError(f"{name} does not begin with a safetensors header")
        encoded = folder.read(name, _LENGTH_BYTES, self._data_start)
        self.header_checksum = zlib.crc32(encoded)
        try:
            self._entries: dict[str, Any] = dict(json.loads(encoded))
        except (TypeError, ValueError) as error:
            raise UnreadableFileError(f"{name} has a broken header") from error
        self.metadata: dict[str, str] = self._entries.pop(_METADATA, None) or {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def shape(self, key: str) -> tuple[int, ...] | None:
        return tuple(self._entries[key]["shape"]) if key in self._entries else None

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """A tensor, or some of its rows."""
        entry = self._entries[key]
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise UnreadableFileError(f"{key} in {self.name} is quantized to {entry['dtype']}")
        shape, (start, end) = list(entry["shape"]), entry["data_offsets"]
        if rows is not None:
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            start, end = start + rows.start * row_bytes, start + rows.stop * row_bytes
            shape[0] = len(rows)
        if start == end:
            return torch.empty(shape, dtype=dtype)
        if self._data_start + end > self._size:
            raise UnreadableFileError(f"{self.name} is cut short")
        data = self._folder.read(self.name, self._data_start + start, self._data_start + end)
        return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape)
