"""The script's line to the process that looks after its rank. Messages are JSON."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

connection: "Connection | None" = None
"""Only a rank's own process has one."""


def send(**message: object) -> None:
    with suppress(OSError):  # The round is over, and this process is about to be ended.
        if connection:
            connection.send_bytes(json.dumps(message).encode())


def ask(**message: object) -> bool:
    """True if nobody answers."""
    send(**message)
    with suppress(OSError, EOFError):
        if connection:
            return bool(json.loads(connection.recv_bytes()))
    return True
