"""One reader for each layout. Each streams a piece's records with their line numbers."""

from collections.abc import Callable

from mptj_trainer.data.files.opening import FileLayout
from mptj_trainer.data.readers.arrays import read_array
from mptj_trainer.data.readers.arrow import read_arrow
from mptj_trainer.data.readers.delimited import read_delimited
from mptj_trainer.data.readers.json_values import read_json
from mptj_trainer.data.readers.open_piece import OpenPiece, Records, Remark, lines_before
from mptj_trainer.data.readers.parquet import read_parquet
from mptj_trainer.data.readers.text import read_text

__all__ = ["OpenPiece", "Remark", "lines_before", "read_piece"]

_READERS: dict[FileLayout, Callable[[OpenPiece], Records]] = {
    "text": read_text,
    "jsonl": read_json,
    "json": read_json,
    "csv": read_delimited,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "npy": read_array,
    "bin": read_array,
}


def read_piece(source: OpenPiece) -> Records:
    return _READERS[source.piece.file.form.layout](source)
