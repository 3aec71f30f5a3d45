"""A shard laid out in a buffer, as the same safetensors file that a checkpoint would hold."""

import mmap
from collections.abc import Callable

from zlib_ng.zlib_ng import crc32

from mptj_trainer.output.checkpoints.host_shard import HostShard, ShardTensors
from mptj_trainer.snapshot_buffers.buffers import Buffer
from mptj_trainer.stores.tensor_files import encode_header, header_checksum

_LONGEST_CHECKSUM = str(2**32)


def header_bytes(shard: ShardTensors) -> int:
    """Room for any checksums, up to a whole page so that the tensors are aligned."""
    size = len(encode_header(shard, dict.fromkeys(shard, _LONGEST_CHECKSUM)))
    return size + -size % mmap.PAGESIZE


def file_bytes(shard: ShardTensors) -> int:
    return header_bytes(shard) + sum(tensor.nbytes for tensor in shard.values())


class ShardFile(HostShard):
    """Empties the buffer. All shards that it is given must have the shapes of the first."""

    def __init__(self, buffer: Buffer, shard: ShardTensors, note: Callable[[str], None]) -> None:
        self.buffer, self.size, self._header_bytes = buffer, file_bytes(shard), header_bytes(shard)
        pages = buffer.map(self.size)
        self._file = memoryview(pages)
        super().__init__(pages, shard, note, self._header_bytes)

    def finish(self) -> int:
        """Once the copies have arrived: write the header, and return its checksum."""
        checksums = {name: str(crc32(self._file[span])) for name, span in self.spans.items()}
        header = encode_header(self._like, checksums, self._header_bytes)
        self._file[: len(header)] = header
        return header_checksum(header)
