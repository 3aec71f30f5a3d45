"""Tokenized shards in a folder. docs/architecture.md describes the format."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal

import numpy as np
from pydantic import BaseModel, ValidationError
from transformers import PreTrainedTokenizerBase

from mptj_api import uris
from mptj_api.spec import DataSpec
from mptj_trainer.data.cache.blocks import BlockWriter, Words, file_size, read_words
from mptj_trainer.data.cache.shards import Shard
from mptj_trainer.data.cache.tallies import Tally
from mptj_trainer.data.encoding.encoder import fingerprint
from mptj_trainer.data.findings import Entry, ShardFindings
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.outages import StorageAwayError

VERSION = 1
"""Raise it with any change to the format."""

Section = Literal["stream", "rows", "index", "stream_digests", "row_digests"]
_OF_ANY_LENGTH = {"stream", "stream_digests"}


class DamagedCacheError(Exception):
    """A shard is not as it was written. Preparing again rebuilds it."""


class Summary(BaseModel):
    """What a shard holds. It is written last, so a shard without one does not exist."""

    words: dict[Section, int] = {}
    records: int = 0
    lines: int = 0
    """Line breaks in the last piece, from which the next piece's line numbers follow."""
    tokens: int = 0
    trained: int = 0
    max_token_id: int = 0
    shared_rows: bool = False
    entries: list[Entry] = []
    stream_starts: list[int] = []
    """Offsets in the stream at which a document begins."""
    row_starts: list[int] = []
    """Rows that go on with no document of the row before."""
    tallies: list[Tally] = []
    """What each piece holds and loses."""
    read_markers: list[int] = []
    """The special and added tokens that some trained position reads."""
    predicted_markers: list[int] = []
    checksum: int = 0

    @property
    def rows(self) -> int:
        return self.words.get("index", 0) // 4

    def computed_checksum(self) -> int:
        # Earlier releases wrote none of these.
        later = ("stream_starts", "row_starts", "tallies", "read_markers", "predicted_markers")
        absent = {name for name in later if not getattr(self, name)}
        return zlib.crc32(self.model_dump_json(exclude={"checksum", *absent}).encode())


class TokenCache:
    """The shards that one tokenizer and one way of reading the data have made."""

    def __init__(
        self, root: Folder, spec: DataSpec, tokenizer: PreTrainedTokenizerBase, rules_version: int
    ) -> None:
        settings = [spec.format, spec.text_field, spec.token_dtype, spec.packing]
        later = [rules_version] if rules_version > 1 else []  # Version 1 is in no folder's name.
        fields = [spec.prompt_field, spec.response_field, spec.verdict_field, *spec.ignore_fields]
        recipe = json.dumps([fingerprint(tokenizer), settings + fields * any(fields), *later])
        self.folder = root / f"v{VERSION}" / hashlib.sha256(recipe.encode()).hexdigest()[:32]
        self.length = spec.sequence_length

    def summary(self, shard: Shard) -> Summary:
        """Return the shard's summary, or raise `DamagedCacheError` unless it is there and whole."""
        for name in self._summary_names(shard):
            with suppress(FileNotFoundError, ValidationError):
                summary = Summary.model_validate_json(self.folder.read(name))
                if summary.checksum == summary.computed_checksum():
                    return summary
        raise self._damaged(shard.key)

    def holds(self, shard: Shard) -> bool:
        with suppress(DamagedCacheError, FileNotFoundError):
            return all(
                self.folder.size(self.name(shard, section)) == file_size(words)
                for section, words in self.summary(shard).words.items()
            )
        return False

    @contextmanager
    def create(self, shard: Shard) -> Iterator["ShardWriter"]:
        """Write a shard that exists only if the block ends without an error."""
        with ExitStack() as files:
            writer = ShardWriter(self, shard, files)
            yield writer
            summary = writer.finish()
        summary.checksum = summary.computed_checksum()
        any_length, this_length = self._summary_names(shard)
        only_stream = summary.words and summary.words.keys() <= _OF_ANY_LENGTH
        name = any_length if only_stream and not writer.used_length else this_length
        self.folder.write(name, summary.model_dump_json().encode())

    def read(self, shard: Shard, summary: Summary, section: Section, start: int, end: int) -> Words:
        name = self.name(shard, section)
        words = read_words(self.folder, name, summary.words[section], start, end)
        if words is None:
            for stale in self._summary_names(shard):
                with suppress(OSError):
                    self.folder.remove(stale)
            raise self._damaged(name)
        return words

    def remembered(self, recipe: bytes, compute: Callable[[], bytes]) -> bytes:
        """Return what `compute` gives, which `recipe` alone decides, and keep it in the cache."""
        name = f"{hashlib.sha256(recipe).hexdigest()[:32]}.found"
        with suppress(FileNotFoundError):
            stored = self.folder.read(name)
            if stored[-4:] == zlib.crc32(stored[:-4], 1).to_bytes(4):
                return stored[:-4]
        content = compute()
        # One try: a cache that others filled may be read-only, which a rank takes for an outage.
        with suppress(OSError, StorageAwayError), self.folder.create(name) as file:
            file.write(content + zlib.crc32(content, 1).to_bytes(4))
        return content

    def _damaged(self, name: str) -> DamagedCacheError:
        where = uris.redact(f"{self.folder.uri}/{name}")
        return DamagedCacheError(f"{where} is missing or damaged. The next start makes it again.")

    def name(self, shard: Shard, section: Section) -> str:
        """A stream serves any sequence length, and rows only their own."""
        stem = shard.key if section in _OF_ANY_LENGTH else f"{shard.key}-{self.length}"
        return f"{stem}.{section}"

    def _summary_names(self, shard: Shard) -> tuple[str, str]:
        return f"{shard.key}.json", f"{shard.key}-{self.length}.json"


class ShardWriter:
    """Appends to a shard's stream of tokens and to its rows."""

    def __init__(self, cache: TokenCache, shard: Shard, files: ExitStack) -> None:
        self._cache, self._shard, self._files = cache, shard, files
        self._writers: dict[Section, BlockWriter] = {}
        self.summary, self.findings = Summary(), ShardFindings()
        self.used_length = False
        """Whether the sequence length had a say, if only in what was dropped."""

    def add_row(self, words: Words) -> None:
        start = self.summary.words.get("rows", 0)
        self.write("index", np.array([start, start + len(words)], "<u8").view("<u4"))
        self.write("rows", words)

    def finish(self) -> Summary:
        for writer in self._writers.values():
            writer.finish()
        self.summary.entries = list(self.findings.entries.values())
        return self.summary

    def write(self, section: Section, words: Words) -> None:
        if not len(words):
            return
        if section not in self._writers:
            name = self._cache.name(self._shard, section)
            file = self._files.enter_context(self._cache.folder.create(name))
            self._writers[section] = BlockWriter(file, name)
        self._writers[section].write(words)
        self.summary.words[section] = self.summary.words.get(section, 0) + len(words)
