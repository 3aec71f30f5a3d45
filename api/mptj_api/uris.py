"""The URIs that a manifest may hold, and keeping their credentials out of sight."""

import re
from collections.abc import Iterable

from mptj_api.names import CLAIMS_DIR

_CLAIM = r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?"
_USER_INFO = re.compile(r"(://)[^/\s:@]{0,256}(:[^\s@]{0,512})?@")
_QUERY = re.compile(r"(://[^\s?]{1,2048}\?)[^\s'\"=]{1,256}=[^\s'\"]*")
_SHORTEST_SECRET = 4
_SHORTEST_WITHIN_A_WORD = 8
"""A shorter value would often match by chance, so it is hidden only where it stands alone."""
HIDDEN = "***"


def pattern(*schemes: str) -> str:
    """A regular expression, for Python and Go alike, for plain paths and URIs of these schemes."""
    forms = [rf"pvc://{_CLAIM}(/.*)?" if name == "pvc" else f"{name}://.+" for name in schemes]
    return "^(" + "|".join([*forms, r"[^:]+", r"[./][^:]*(:[^/].*)?"]) + ")$"


def scheme(uri: str) -> str:
    """The part before `://`; empty for a plain path."""
    name, separator, _ = uri.partition("://")
    return name if separator else ""


def split_claim(uri: str) -> tuple[str, str] | None:
    """The claim and the path inside it, for a `pvc://` URI."""
    if scheme(uri) != "pvc":
        return None
    claim, _, path = uri.removeprefix("pvc://").partition("/")
    return claim, path


def mount_path(claim: str) -> str:
    """Where the operator mounts a claim in every worker."""
    return f"{CLAIMS_DIR}/{claim}"


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide the user info and query strings of URIs, and the given values."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_WITHIN_A_WORD:
            text = text.replace(secret, HIDDEN)
        elif len(secret) >= _SHORTEST_SECRET and not secret.isdigit():  # As in MAX_TOKENS=4096.
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
    return _QUERY.sub(rf"\1{HIDDEN}", _USER_INFO.sub(rf"\1{HIDDEN}@", text))
