"""Keeping the values of secret variables out of status, Events and errors."""

import re
from collections.abc import Mapping

from mptj_api import uris

COPY_PREFIX = "MPTJ_SECRET_"
"""The operator gives each variable that comes from a Secret a second name, which begins so."""
_SECRET_NAME = re.compile(
    "TOKEN(?!IZER)|SECRET|PASS|KEY|CREDENTIAL|AUTH|CONNECTION_?STRING", re.IGNORECASE
)


def hide(text: str, environment: Mapping[str, str]) -> str:
    """Text with no credentials in URIs, and no value of a variable that is named like a secret."""
    # A Secret that was made from a file ends in a line break, which its user strips.
    values = (value.strip() for name, value in environment.items() if _SECRET_NAME.search(name))
    return uris.redact(text, values)
