"""Telling a file's layout from its name and its first bytes."""

import codecs
import json
import re
from pathlib import PurePosixPath
from typing import IO

from mptj_trainer.data.files.opening import Compression, FileLayout, Form, decompressed
from mptj_trainer.data.files.token_files import form_by_header
from mptj_trainer.data.findings import RecordError

HEAD_BYTES = 2**16
ARROW_FILE = b"ARROW1\0\0"
_ARROW_STREAM = b"\xff\xff\xff\xff"

DATA_SUFFIXES: dict[str, FileLayout] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".npy": "npy",
    ".bin": "bin",
}
_LFS_POINTER = b"version https://git-lfs"
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2)$")
_COMPRESSIONS: dict[Compression, bytes] = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh\d1AY&SY",
}
_MARKS = {  # UTF-32's first, as one of them begins with one of UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def suffix_of(uri: str) -> str:
    """The extension, without that of a compression."""
    return PurePosixPath(_COMPRESSED_SUFFIX.sub("", uri.lower())).suffix


def sniff(uri: str, stored: IO[bytes]) -> Form:
    stored.seek(0)
    magic = stored.read(len(_LFS_POINTER))
    stored.seek(0)
    if magic == _LFS_POINTER:
        raise RecordError("this is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if uri.lower().endswith(".bin"):  # Bare tokens can spell a compression's magic number.
        return form_by_header(stored)
    compression = next(
        (name for name, sign in _COMPRESSIONS.items() if re.match(sign, magic)), None
    )
    with decompressed(stored, compression) as content:
        head = content.read(HEAD_BYTES)
    named = DATA_SUFFIXES.get(suffix_of(uri))
    if head.startswith(b"PAR1\x15") or named == "parquet":
        if compression:
            raise RecordError(f"Parquet can't be read inside {compression}. Decompress the file.")
        return Form(layout="parquet")
    if head.startswith((ARROW_FILE, _ARROW_STREAM)) or named == "arrow":
        if compression:
            raise RecordError(f"Arrow can't be read inside {compression}. Decompress the file.")
        return Form(layout="arrow")
    if head.startswith(b"\x93NUMPY") or named in ("npy", "bin"):
        return Form(layout="bin" if named == "bin" else "npy", compression=compression)
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8")
    text = head.decode(encoding, errors="replace").lstrip("\ufeff")
    if text[:1024].count("\0") > max(1, len(text[:1024]) // 64):  # A stray one is still text.
        raise RecordError(
            "this is not text: it may be an archive, a spreadsheet, or UTF-16 with no byte-order "
            "mark. Save the data as UTF-8 text, JSON Lines or CSV, or as Parquet."
        )
    return Form(layout=_text_layout(text, named), compression=compression, encoding=encoding)


def _text_layout(text: str, named: FileLayout | None) -> FileLayout:
    if named == "csv":
        return named
    first, _, rest = text.strip().replace("\r", "\n").partition("\n")
    try:
        value = json.loads(first)
    except (ValueError, RecursionError):
        value = None
    if named != "json":  # JSON Lines often comes as `part-0001` or `train.txt`.
        records = isinstance(value, dict) and rest.lstrip()[:1] in ("", "{")
        return "jsonl" if records or (first.startswith('{"') and not rest) else "text"
    one_a_line = value is not None if rest else not first.startswith("[")
    return "jsonl" if one_a_line else "json"
