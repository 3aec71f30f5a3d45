"""JSON Lines, a JSON array, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from mptj_trainer.data.findings import RecordError
from mptj_trainer.data.readers.open_piece import OpenPiece, Records, too_long
from mptj_trainer.data.records.contents import MAX_RECORD_CHARACTERS

_BETWEEN = re.compile(r"[\s,\ufeff]*")
"""Joined files leave a byte-order mark between records, and hand edits a spare comma."""
_LONGEST_LITERAL = 16


def read_json(source: OpenPiece) -> Records:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(pairs)
        if len(record) < len(pairs):
            for key, value in pairs:
                if record[key] != value and (source.schema.uses(key) or key in ("role", "content")):
                    raise RecordError(f"two fields are called `{key}`. Remove one.", cursor.line)
        return record

    one_a_line = source.piece.file.form.layout == "jsonl"
    decoder = json.JSONDecoder(object_pairs_hook=unique, strict=False)
    cursor = _Cursor(source.text(), decoder, one_a_line=one_a_line)
    in_array = False
    while character := cursor.peek():
        if not one_a_line and character == ("]" if in_array else "["):
            in_array = not in_array
            cursor.skip()
        else:
            yield cursor.line, cursor.value()
    if in_array:
        raise RecordError("the array is never closed. Was the file cut short?", cursor.line)


class _Cursor:
    """Parses one value at a time from text that comes in chunks."""

    def __init__(
        self, chunks: Iterator[str], decoder: json.JSONDecoder, *, one_a_line: bool
    ) -> None:
        self._chunks, self._decoder, self._one_a_line = chunks, decoder, one_a_line
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The first character of the next value; empty at the end."""
        while True:
            if gap := _BETWEEN.match(self._text, self._at):
                self._advance(gap.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> object:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                near_end = len(self._text) - error.pos < _LONGEST_LITERAL
                failure = self._invalid(error)
                if (near_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                raise failure from None
            except (RecursionError, ValueError):
                problem = "the record is nested too deeply, or has a number too long. Simplify it."
                raise RecordError(problem, self.line) from None
            if not isinstance(value, dict | list | str | None):
                raise RecordError('a record must be an object, such as {"text": "..."}.', self.line)
            self._advance(end)
            return value

    def _invalid(self, error: json.JSONDecodeError) -> RecordError:
        # A line that is cut short is noticed only on the next.
        below = 0 if self._one_a_line else self._text.count("\n", self._at, error.pos)
        seen = self._text[max(self._at, error.pos - 20) : error.pos + 20]
        return RecordError(
            f"not valid JSON: {error.msg.removesuffix(' at')} near {seen!r}. Correct or remove "
            "the record.",
            self.line + below,
        )

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """Double what is unread, so that a long record is parsed only a few times."""
        parts = [self._text[self._at :]]
        unread = size = len(parts[0])
        if unread > MAX_RECORD_CHARACTERS:
            raise too_long(self.line)
        for chunk in self._chunks:
            parts.append(chunk)
            size += len(chunk)
            if size > min(2 * unread, MAX_RECORD_CHARACTERS):
                break
        self._text, self._at = "".join(parts), 0
        return size > unread
