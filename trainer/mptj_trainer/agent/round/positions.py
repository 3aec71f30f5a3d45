"""Asking a rank how far it has come in its collectives, as torch's flight recorder counts them."""

import json

import aiohttp

from mptj_api.protocol.up import Position

_PATIENCE = aiohttp.ClientTimeout(total=1)


async def ask(rank: int, socket_path: str) -> Position | None:
    """Return a rank's position, or None if it does not answer. Answering needs no Python."""
    connector = aiohttp.UnixConnector(socket_path)
    try:
        async with aiohttp.ClientSession(connector=connector, timeout=_PATIENCE) as session:
            nccl = await _counts(session, "dump_nccl_trace_json")
            gloo = await _counts(session, "fr_trace_json")
    except (aiohttp.ClientError, OSError, ValueError):
        return None
    return Position(
        rank=rank,
        started=sum(max(started, done) if started else queued for queued, started, done in nccl),
        completed=sum(done for _, _, done in nccl),
        on_host=sum(queued for queued, _, _ in gloo),
    )


async def _counts(session: aiohttp.ClientSession, handler: str) -> list[tuple[int, ...]]:
    """Return the last enqueued, started and completed collective of each process group."""
    url = f"http://rank/handler/{handler}?includecollectives=false"
    async with session.post(url) as response:
        if not response.ok:
            return []  # A CPU build has no NCCL.
        groups = json.loads(await response.read()).get("pg_status", {}).values()
    stages = ("enqueued", "started", "completed")
    return [tuple(max(int(g[f"last_{stage}_collective"]), 0) for stage in stages) for g in groups]
