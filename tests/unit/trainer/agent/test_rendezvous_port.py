"""A lead whose agent answers, and whose launcher can't be reached."""

import asyncio

import pytest
from aiohttp import web

from mptj_api import names
from mptj_trainer.agent.round import peers
from tests.unit.trainer.agent.test_peers import ADDRESSES, network, probed

__all__ = ["network"]


def test_a_port_that_drops_packets_is_a_broken_link_until_the_ranks_have_met(network):
    network.listen(0, network.agent)
    network.drop(0, network.lead)
    found = network.seen_from(1, size=2)
    assert probed(found) == ([0], ADDRESSES[0])
    found.have_met = True
    assert probed(found) == ([], None)


@pytest.mark.parametrize(
    ("warm", "ready", "patience", "failing"),
    [(503, 200, 0, []), (200, 503, 0, []), (200, 200, 600, []), (200, 200, 0, [0])],
    ids=["importing", "no roster", "just begun", "rejected"],
)
def test_a_refusal_counts_only_once_the_lead_has_long_been_at_work(
    network, monkeypatch, warm, ready, patience, failing
):
    monkeypatch.setattr(peers, "_REFUSING_SECONDS", patience)
    monkeypatch.setattr(peers, "SILENT_SECONDS", 30)
    found = network.seen_from(1, size=2)

    async def answer(request):
        return web.Response(status={names.WARM_PATH: warm, names.READY_PATH: ready}[request.path])

    async def scenario():
        lead = web.ServerRunner(web.Server(answer))
        await lead.setup()
        await web.TCPSite(lead, ADDRESSES[0], network.agent).start()
        for _ in range(2):
            await found.probe()
        await lead.cleanup()

    asyncio.run(scenario())
    assert (found.failing, bool(found.lost), found.silent) == (failing, bool(failing), [])
