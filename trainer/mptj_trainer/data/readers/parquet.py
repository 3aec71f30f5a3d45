"""Parquet, which divides at its row groups. A record's line is its row in the file."""

import pyarrow.parquet as pq

from mptj_trainer.data.readers.open_piece import CHUNK_BYTES, OpenPiece, Records
from mptj_trainer.data.readers.tables import BATCH_ROWS, Columns, decoding


def read_parquet(source: OpenPiece) -> Records:
    piece, stored = source.piece, source.stored
    with decoding("Parquet"):
        file = pq.ParquetFile(
            stored, buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        columns = Columns(source, file.schema_arrow)
        row = 0
        for group in range(file.num_row_groups):
            count = file.metadata.row_group(group).num_rows
            if count and piece.start <= piece.file.size * row // file.metadata.num_rows < piece.end:
                batches = file.iter_batches(BATCH_ROWS, [group], columns.read, use_threads=False)
                yield from enumerate(columns.rows(batches), row + 1)
            row += count
