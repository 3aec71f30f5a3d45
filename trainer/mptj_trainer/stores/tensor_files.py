"""Tensors by ranges of rows: a rank's slices of them, and safetensors files in any folder.

The safetensors library needs a local path or a whole file in memory, and holds the GIL while it
writes. This streams to object stores, beside training, and reads by ranges of bytes.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch
from zlib_ng.zlib_ng import crc32  # The same sums as zlib's, several times faster.

from mptj_trainer.stores.folders import Readable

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

    def values_in(self, rows: range) -> range:
        """Where some rows lie in the whole tensor, when that is flattened."""
        each = math.prod(self.shape[1:])
        return range(rows.start * each, rows.stop * each)

    def fill(self, first: int, values: torch.Tensor) -> None:
        """Take what is this rank's from flat values, which begin at `first` in the whole tensor."""
        own = self.values_in(self.rows)
        if both := overlap(own, range(first, first + len(values))):
            target = self.local.view(-1)[both.start - own.start : both.stop - own.start]
            target.copy_(values[both.start - first : both.stop - first])


def _chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A tensor's bytes. Those on a device come to the host a little at a time."""
    if tensor.numel():
        for chunk in tensor.reshape(-1).view(torch.uint8).split(_CHUNK_BYTES):
            yield chunk.cpu().numpy().data


def checksum(tensor: torch.Tensor, so_far: int = 0) -> int:
    """`so_far` is the checksum of the values before these, for a tensor that comes in pieces."""
    for chunk in _chunks(tensor):
        so_far = crc32(chunk, so_far)
    return so_far


def widest_first(tensors: Mapping[str, torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
    """The order in a file, which keeps every tensor aligned."""
    return sorted(tensors.items(), key=lambda item: -item[1].element_size())


def encode_header(
    tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str], least_bytes: int = 0
) -> bytes:
    """All that comes before the first tensor in a file."""
    header: dict[str, Any] = {_METADATA: dict(metadata)}
    end = 0
    for name, tensor in widest_first(tensors):
        start, end = end, end + tensor.nbytes
        dtype = _DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    encoded = json.dumps(header).encode().ljust(least_bytes - _LENGTH_BYTES)
    encoded += b" " * (-len(encoded) % _LENGTH_BYTES)
    return len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded


def write_tensors(
    file: IO[bytes],
    tensors: Mapping[str, torch.Tensor],
    metadata: Mapping[str, str],
    tick: Callable[[], None],
) -> int:
    """Write tensors as safetensors, and return the checksum of the header."""
    header = encode_header(tensors, metadata)
    file.write(header)
    for _, tensor in widest_first(tensors):
        write_values(file, tensor, tick)
    return header_checksum(header)


def write_values(file: IO[bytes], tensor: torch.Tensor, tick: Callable[[], None]) -> None:
    for chunk in _chunks(tensor):
        file.write(chunk)
        tick()


def header_checksum(header: bytes) -> int:
    return crc32(header[_LENGTH_BYTES:])


class TensorFile:
    """A safetensors file, of which only the header has been read."""

    def __init__(self, folder: Readable, name: str) -> None:
        self.name = name
        self._folder = folder
        self._size = folder.size(name)
        length = int.from_bytes(folder.read(name, 0, min(_LENGTH_BYTES, self._size)), "little")
        self.data_start = _LENGTH_BYTES + length
        if length > _MAX_HEADER_BYTES or self.data_start > self._size:
            raise UnreadableFileError(f"{name} does not begin with a safetensors header")
        encoded = bytes(folder.read(name, _LENGTH_BYTES, self.data_start))
        self.header_checksum = crc32(encoded)
        try:
            self._entries: dict[str, Any] = dict(json.loads(encoded))
        except (TypeError, ValueError) as error:
            raise UnreadableFileError(f"{name} has a broken header") from error
        self.metadata: dict[str, str] = self._entries.pop(_METADATA, None) or {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def shape(self, key: str) -> tuple[int, ...] | None:
        return tuple(self._entries[key]["shape"]) if key in self._entries else None

    def dtype(self, key: str) -> torch.dtype:
        if (name := self._entries[key]["dtype"]) not in _DTYPES:
            raise UnreadableFileError(f"{key} in {self.name} is quantized to {name}")
        return _DTYPES[name]

    def span(self, key: str, values: range) -> range:
        """The file's bytes that hold some of a tensor's values, counted as if it were flat."""
        start = self.data_start + self._entries[key]["data_offsets"][0]
        width = self.dtype(key).itemsize
        return range(start + values.start * width, start + values.stop * width)

    def read_bytes(self, start: int, stop: int) -> bytes | memoryview:
        data = self._folder.read(self.name, start, stop) if stop <= self._size else b""
        if len(data) != stop - start:
            raise UnreadableFileError(f"{self.name} is cut short")
        return data

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """A tensor, or some of its rows."""
        first, shape = 0, tuple(self._entries[key]["shape"])
        if rows is not None:
            first, shape = rows.start * math.prod(shape[1:]), (len(rows), *shape[1:])
        if not (span := self.span(key, range(first, first + math.prod(shape)))):
            return torch.empty(shape, dtype=self.dtype(key))
        data = bytearray(self.read_bytes(span.start, span.stop))
        return torch.frombuffer(data, dtype=self.dtype(key)).reshape(shape)
