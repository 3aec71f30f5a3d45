"""Bounded types for a report's fields. A report comes from a pod that runs a user's code."""

from bisect import bisect_right
from itertools import accumulate
from typing import Annotated

from pydantic import AfterValidator, Field

from mptj_api import uris

MAX_MESSAGE_BYTES = 1200


def tidy_message(text: str) -> str:
    """Make text safe for status, Events and logs: short, printable, and with no credentials."""
    text = uris.redact(text[: 8 * MAX_MESSAGE_BYTES])
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    sizes = list(accumulate(len(c.encode()) + (c in '"\\') for c in text))  # In bytes of JSON.
    if not sizes or sizes[-1] <= MAX_MESSAGE_BYTES:
        return text
    return text[: bisect_right(sizes, MAX_MESSAGE_BYTES - 3)] + "..."


SafeText = Annotated[str, AfterValidator(tidy_message)]
WholeNumber = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0, le=1e15)]
Timestamp = Annotated[float, Field(ge=0, le=1e11)]
"""Seconds since the epoch."""
WorkerIndex = Annotated[int, Field(ge=0, lt=10_000)]
"""A worker's `rank` in its roster."""
OptimisationName = Annotated[str, Field(max_length=32)]
