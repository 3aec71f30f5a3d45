"""The shards' port gives a bounded piece to a worker of the job, and nothing to anyone else."""

import asyncio

import aiohttp
import pytest

from mptj_trainer.snapshot_buffers.buffers import LABEL_BYTES, Label, SnapshotBuffers, SnapshotId
from mptj_trainer.snapshot_buffers.requests import MAX_PIECE_BYTES, signature
from mptj_trainer.snapshot_buffers.server import SnapshotServer
from tests.cluster.machine.daemon import free_ports

TOKEN = b"t" * 32
FILE = "/1/5/shard"
PIECE = f"bytes={LABEL_BYTES + 1}-{LABEL_BYTES + 4}"


@pytest.fixture
def ask(request):
    buffers = SnapshotBuffers.create(1, owner=request)
    label = Label(snapshot=SnapshotId(1, 5), name="shard", size=7)
    buffers.shards[0][0][1].put(label, b"weights")

    async def ask(
        path, *, method="GET", token=TOKEN, held=TOKEN, piece=PIECE, headers=(), data=None
    ):
        server, (port,) = SnapshotServer(buffers), free_ports(1)
        buffers.set_token(held)
        await server.start("127.0.0.1", port)
        sent = {"Authorization": signature(token, path), "Range": piece} | dict(headers)
        sent = {name: value for name, value in sent.items() if value}
        url = f"http://127.0.0.1:{port}{path}"
        try:
            async with aiohttp.request(method, url, headers=sent, data=data) as response:
                return response.status, await response.read()
        finally:
            await server.stop()

    return lambda *args, **options: asyncio.run(ask(*args, **options))


def test_a_worker_of_the_job_gets_the_bytes_that_it_asks_for(ask):
    assert ask(FILE) == (206, b"eigh")


@pytest.mark.parametrize(
    ("path", "options", "status"),
    [
        (FILE, {"token": b"another job's"}, 403),
        ("/inventory", {"token": b"another job's"}, 403),
        (FILE, {"headers": {"Authorization": ""}}, 403),
        (FILE, {"headers": {"Authorization": "é"}}, 403),
        (FILE, {"headers": {"Authorization": signature(TOKEN, "/inventory")}}, 403),
        (FILE, {"token": b"", "held": b""}, 403),
        (FILE, {"piece": ""}, 416),
        (FILE, {"piece": "bytes=0-"}, 416),
        (FILE, {"piece": "bytes=-5"}, 416),
        (FILE, {"piece": "lines=1-2"}, 416),
        (FILE, {"piece": f"bytes=0-{MAX_PIECE_BYTES}"}, 416),
        (FILE, {"method": "PUT"}, 405),
        (FILE, {"data": b"body"}, 400),
        (FILE, {"headers": {"Long": "x" * 1000}}, 400),
        ("/1/6/shard", {}, 404),
        ("/1/5/manifest.json", {}, 404),
    ],
)
def test_all_else_is_refused(ask, path, options, status):
    found, body = ask(path, **options)
    assert (found, b"eigh" in body) == (status, False)
