"""Reading from the job's workers: which snapshots they hold, those files, and a compile cache.

A stranger may have a worker's old address. So an answer counts only once its last bytes have proven
that a holder of the job's token made all of it, for this very request.
"""

import hmac
import io
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import IO

from mptj_api.protocol.down import Roster
from mptj_api.wire import Record
from mptj_trainer.snapshot_buffers import compile_cache, requests
from mptj_trainer.snapshot_buffers.buffers import SnapshotBuffers, SnapshotId
from mptj_trainer.snapshot_buffers.pages import new_pages
from mptj_trainer.snapshot_buffers.requests import Inventory

_CONNECT_SECONDS = 2.5
_ANSWER_SECONDS = 10.0
_PIECE_SECONDS = 120.0
_MAX_INVENTORY_BYTES = 2**20
_ASKED_AT_ONCE = 64


class Whereabouts(Record):
    """Where the files of one snapshot are."""

    snapshot: SnapshotId
    shards: int
    sizes: dict[str, int]
    holders: dict[str, list[str]]
    """For each file, the addresses of the workers that have it."""

    @property
    def whole(self) -> bool:
        return len(self.holders) > self.shards


def take_stock(inventories: Mapping[str, Inventory]) -> list[Whereabouts]:
    """Return the snapshots whose manifest some worker has, newest first."""
    held = [(address, label) for address, each in inventories.items() for label in each.labels]
    shards = {label.snapshot: label.shards for _, label in held if label.shards}
    found = {
        id_: Whereabouts(snapshot=id_, shards=n, sizes={}, holders={}) for id_, n in shards.items()
    }
    for address, label in held:
        if each := found.get(label.snapshot):
            each.sizes[label.name] = label.size
            each.holders.setdefault(label.name, []).append(address)
    return [found[snapshot] for snapshot in sorted(found, reverse=True)]


def newest_whole(inventories: Mapping[str, Inventory]) -> Whereabouts | None:
    return next((each for each in take_stock(inventories) if each.whole), None)


@dataclass(frozen=True)
class Holders:
    """The workers' snapshot buffers, as one worker reads them: its own, and others' over HTTP."""

    buffers: SnapshotBuffers
    roster: Roster

    def survey(self, addresses: Iterable[str]) -> dict[str, Inventory]:
        """Return this worker's inventory and the others'. A silent worker's is empty."""
        own = self.roster.own_address
        others = sorted({*addresses} - {own}) if self.roster.snapshot_port else []
        with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
            theirs = dict(zip(others, pool.map(self._inventory, others), strict=True))
        return {own: Inventory(labels=self.buffers.labels())} | theirs

    def read_into(
        self, target: memoryview, address: str, snapshot: SnapshotId, name: str, start: int = 0
    ) -> None:
        """Fill `target` from a worker's copy of a file, or raise OSError and leave junk there."""
        for first in range(0, len(target), requests.MAX_PIECE_BYTES):
            piece = target[first : first + requests.MAX_PIECE_BYTES]
            if address != self.roster.own_address:
                path = requests.piece_path(snapshot, name, start + first, len(piece))
                self._download_into(piece, address, path)
            elif self.buffers.find(snapshot, name).read_into(piece, start + first) != len(piece):
                raise ConnectionError(f"{name} was cut short")

    @contextmanager
    def compile_cache_of(self, address: str, deadline: float) -> Iterator[IO[bytes]]:
        """Fetch a worker's archive into a nameless file, or raise OSError.

        `deadline` is by `time.monotonic`.
        """
        path = requests.COMPILE_CACHE_PATH.format(processor=requests.processor())
        with tempfile.TemporaryFile() as archive:
            self._download(archive, address, path, compile_cache.MAX_BYTES, deadline)
            archive.seek(0)
            yield archive

    def _inventory(self, address: str) -> Inventory:
        text, deadline = io.BytesIO(), time.monotonic() + _ANSWER_SECONDS
        with suppress(OSError, ValueError):
            self._download(text, address, requests.INVENTORY_PATH, _MAX_INVENTORY_BYTES, deadline)
            return Inventory.model_validate_json(text.getvalue())
        return Inventory()

    def _download_into(self, target: memoryview, address: str, path: str) -> None:
        """Fetch an answer of known length, with no copy."""
        with self._get(address, path, time.monotonic() + _PIECE_SECONDS) as (answer, proof):
            for first in range(0, len(target), requests.HASHED_AT_ONCE_BYTES):
                part = target[first : first + requests.HASHED_AT_ONCE_BYTES]
                proof.update(part[: answer.readinto(part)])
            _check(proof, answer.read(proof.digest_size))

    def _download(
        self, file: IO[bytes], address: str, path: str, max_bytes: int, deadline: float
    ) -> None:
        """Fetch an answer of unknown length."""
        with self._get(address, path, deadline) as (answer, proof):
            tail = b""
            while part := answer.read1(requests.HASHED_AT_ONCE_BYTES):
                part = tail + part
                part, tail = part[: -proof.digest_size], part[-proof.digest_size :]
                if file.tell() + len(part) > max_bytes:
                    raise ConnectionError("its answer is too large")
                proof.update(part)
                file.write(part)
            _check(proof, tail)

    @contextmanager
    def _get(
        self, address: str, path: str, deadline: float
    ) -> Iterator[tuple[HTTPResponse, hmac.HMAC]]:
        """Ask for a challenge, and then ask in earnest. Yield the answer and its HMAC."""
        if not (token := self.buffers.token):
            raise PermissionError("this worker does not know the job's token")
        source = self.roster.own_address, 0
        connection = HTTPConnection(address, self.roster.snapshot_port, _CONNECT_SECONDS, source)

        def ask(headers: dict[str, str], expected: HTTPStatus) -> HTTPResponse:
            connection.request("GET", path, headers=headers)
            if (response := connection.getresponse()).status != expected:
                raise ConnectionError(f"it answers with HTTP {response.status}")
            return response

        try:
            connection.auto_open = 0  # A second socket would have no deadline.
            connection.connect()
            connection.sock.settimeout(_ANSWER_SECONDS)
            with closing(connection), _cut_at(deadline, connection.sock):
                with ask({}, HTTPStatus.UNAUTHORIZED) as refusal:
                    challenge = refusal.getheader(requests.CHALLENGE_HEADER, "")
                exchange = requests.Exchange(address, challenge, secrets.token_hex(16), path)
                signature = exchange.signature(token)
                signed = {"Authorization": signature, requests.NONCE_HEADER: exchange.nonce}
                with ask(signed, HTTPStatus.OK) as answer:
                    yield answer, exchange.proof(token)
        except HTTPException as error:
            raise ConnectionError(repr(error)) from error


@contextmanager
def _cut_at(deadline: float, line: socket.socket) -> Iterator[None]:
    """Shut a connection down at a deadline. Its own timeout starts again with every byte."""

    def cut() -> None:
        with suppress(OSError):
            own.shutdown(socket.SHUT_RDWR)

    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError("its answer is too slow")
    with line.dup() as own:  # http.client closes its handle while a response is still read.
        timer = threading.Timer(seconds, cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        except (OSError, HTTPException):
            if time.monotonic() >= deadline:
                raise TimeoutError("its answer is too slow") from None
            raise
        finally:
            timer.cancel()
            timer.join()


def _check(proof: hmac.HMAC, last_bytes: bytes) -> None:
    if not hmac.compare_digest(last_bytes, proof.digest()):
        raise PermissionError("its answer is damaged, or not signed with the job's token")


class SnapshotFiles:
    """Reads each file from the nearest copy that answers or, if `spare`, from the next nearest."""

    def __init__(self, holders: Holders, found: Whereabouts, *, spare: bool = False) -> None:
        self.snapshot, self.uri = found.snapshot, f"the snapshot of step {found.snapshot.step}"
        self._holders, self._found, self._spare = holders, found, spare
        self._failed: set[str] = set()

    def size(self, name: str) -> int:
        if name not in self._found.sizes:
            raise FileNotFoundError(name)
        return self._found.sizes[name]

    def read(self, name: str, start: int | None = None, end: int | None = None) -> memoryview:
        size = len(range(self.size(name))[start:end])
        data = memoryview(new_pages(max(size, 1)))[:size]  # Making a bytearray would hold the GIL.
        for address in self._in_order(self._found.holders[name]):
            with suppress(OSError):
                self._holders.read_into(data, address, self.snapshot, name, start or 0)
                return data
            self._failed.add(address)
        raise FileNotFoundError(f"no worker gives {name}")

    def _in_order(self, addresses: list[str]) -> list[str]:
        """Order a file's holders. Workers that lack it begin at different ones, to spread load."""
        roster = self._holders.roster
        has_it = roster.own_address in addresses
        first = addresses.index(roster.own_address) if has_it else roster.rank
        first = (first + self._spare) % len(addresses)
        return sorted(addresses[first:] + addresses[:first], key=self._failed.__contains__)
