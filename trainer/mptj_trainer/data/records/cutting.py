"""Cutting a long document where tokenizing the parts gives the tokens of the whole.

Tokenizers need memory in proportion to a string, and use one core for it. No usual tokenizer
joins a word to the space after it, or a single line break to the word after it.
"""

import re
from collections.abc import Iterable, Iterator

from mptj_trainer.data.records.contents import Text

STRETCH = 2**13
"""The least that is cut off, and how far beyond that a good place is looked for."""

_PLACES = (re.compile(r"(?<=\w) (?=\w)"), re.compile(r"(?<=\S\n)\w"))
_BYTE_PLACES = (
    re.compile(rb"(?<=\w) (?=\w)"),
    re.compile(rb"(?<=\S\n)[\w\xc0-\xff]|(?<=\S\r\n)[\w\xc0-\xff]"),
    re.compile(rb"(?<=[\x80-\xbf]) (?=[\xc0-\xff])"),
    re.compile(rb"[^\n\x80-\xbf]"),  # At least not inside a character or a CRLF.
)


def cut(chunks: Iterable[str], *, opens: bool = True, closes: bool = True) -> Iterator[Text]:
    """The text in stretches."""
    text = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > 2 * STRETCH:
            least = start + STRETCH
            places = (place.search(text, least, least + STRETCH) for place in _PLACES)
            end = next((place.start() for place in places if place), least)
            yield Text(text[start:end], opens, closes=False)
            start, opens = end, False
        text = text[start:]
    yield Text(text, opens, closes)


def first_cut(window: bytes) -> int:
    """The first good place in some UTF-8."""
    places = (place.search(window) for place in _BYTE_PLACES)
    return next((place.start() for place in places if place), len(window))
