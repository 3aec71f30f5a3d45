"""Files of 32-bit words, of which any range can be read and checked without reading the rest.

Each block of words is followed by a CRC-32. That also covers the file's name and the block's
number, so a block in the wrong place is as damaged as one with a flipped bit.
"""

import zlib
from typing import IO

import numpy as np
from numpy.typing import NDArray

from mptj_trainer.stores.folders import Folder

Words = NDArray[np.uint32]

_WORDS = 1024
_DATA = 4 * _WORDS
_BLOCK = _DATA + 4


def file_size(words: int) -> int:
    return 4 * words + 4 * -(-words // _WORDS)


class BlockWriter:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self._pending = bytearray()
        self._blocks = 0

    def write(self, words: Words) -> None:
        self._pending += words.astype("<u4", copy=False).tobytes()
        self._emit(len(self._pending) // _DATA * _DATA)

    def finish(self) -> None:
        self._emit(len(self._pending))

    def _emit(self, size: int) -> None:
        for start in range(0, size, _DATA):
            data = self._pending[start : start + _DATA]
            self._file.write(data + _checksum(self._name, self._blocks, data))
            self._blocks += 1
        del self._pending[:size]


def read_words(folder: Folder, name: str, total: int, start: int, end: int) -> Words | None:
    """Words `start` up to `end` of a file that holds `total`, or None if they are damaged."""
    first = start // _WORDS
    begin, stop = first * _BLOCK, min(-(-end // _WORDS) * _BLOCK, file_size(total))
    try:
        stored = folder.read(name, begin, stop)
    except FileNotFoundError:
        return None
    blocks = [stored[at : at + _BLOCK] for at in range(0, len(stored), _BLOCK)]
    if len(stored) != stop - begin or any(
        block[-4:] != _checksum(name, number, block[:-4])
        for number, block in enumerate(blocks, first)
    ):
        return None
    words = np.frombuffer(b"".join(block[:-4] for block in blocks), "<u4")
    return words[start - first * _WORDS : end - first * _WORDS]


def _checksum(name: str, number: int, data: bytes | bytearray) -> bytes:
    return zlib.crc32(data, zlib.crc32(f"{name}:{number}".encode())).to_bytes(4, "little")
