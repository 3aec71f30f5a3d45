"""Parquet, which divides at its row groups. A record's line is its row in the file."""

import pyarrow as pa
import pyarrow.parquet as pq

from mptj_trainer.data.findings import RecordError
from mptj_trainer.data.readers.open_piece import CHUNK_BYTES, OpenPiece, Records

_BATCH_ROWS = 64


def read_parquet(source: OpenPiece) -> Records:
    try:
        yield from _rows(source)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        # Arrow reports a broken page as a bare OSError. The network's has a number or a subclass.
        transient = isinstance(error, OSError) and (error.errno or type(error) is not OSError)
        if transient or isinstance(error, MemoryError):
            raise
        raise RecordError(f"not valid Parquet ({error}). Write or copy it again.") from None


def _rows(source: OpenPiece) -> Records:
    piece = source.piece
    file = pq.ParquetFile(
        source.stored, buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    names = file.schema_arrow.names
    if not source.schema.fits(names):
        raise RecordError(f"{source.schema.mismatch(names)}.")
    columns = [name for name in names if source.schema.uses(name)]
    row = 0
    for group in range(file.num_row_groups):
        count = file.metadata.row_group(group).num_rows
        if count and piece.start <= piece.file.size * row // file.metadata.num_rows < piece.end:
            batches = file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)
            yield from enumerate((one for batch in batches for one in batch.to_pylist()), row + 1)
        row += count
