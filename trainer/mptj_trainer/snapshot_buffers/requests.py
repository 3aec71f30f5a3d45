"""What both ends of the snapshot port agree on. Ranks import it, and so need no HTTP server."""

import hashlib
import hmac
from pathlib import Path

from pydantic import Field

from mptj_api.wire import Record
from mptj_trainer.snapshot_buffers.buffers import Label, SnapshotId

INVENTORY_PATH = "/inventory"
COMPILE_CACHE_PATH = "/compile-cache/{processor}/{nonce}"
MAX_PIECE_BYTES = 32 * 2**20


class Inventory(Record):
    labels: list[Label] = Field(default_factory=list)
    leaving: bool = False
    """The worker exits as soon as others can do without it."""


def file_path(snapshot: SnapshotId, name: str) -> str:
    return f"/{snapshot.fence}/{snapshot.step}/{name}"


def signature(token: bytes, path: str) -> str:
    """Sign a request. The token is never sent, since a stranger may have a peer's old address."""
    return hmac.new(token, path.encode(errors="replace"), "sha256").hexdigest()


def answer_proof(token: bytes, path: str) -> hmac.HMAC:
    """Return an HMAC to feed an answer to. The path's nonce ties the answer to one request.

    No request's signature can stand in for it, since every path begins with a slash.
    """
    return hmac.new(token, f"answer to {path}\n".encode(), "sha256")


def processor() -> str:
    """Return a digest of the instructions that this machine's processor has."""
    with Path("/proc/cpuinfo").open("rb") as lines:
        features = next((line for line in lines if line.startswith((b"flags", b"Features"))), b"")
    return hashlib.sha256(features).hexdigest()[:16]
