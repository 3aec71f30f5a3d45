"""Peers on loopback. A listener whose queue is full drops packets, as a cut link does."""

import asyncio
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from mptj_api import names
from mptj_api.protocol.down import Roster
from mptj_api.protocol.up import MAX_UNREACHABLE
from mptj_trainer.agent.round import peers
from tests.cluster.machine.daemon import free_ports

ADDRESSES = [f"127.0.0.{n}" for n in range(1, 6)]


@pytest.fixture
def network(monkeypatch):
    """Nothing listens at first, so every port refuses."""
    ports = SimpleNamespace(**dict(zip(("agent", "lead"), free_ports(2), strict=True)))
    monkeypatch.setattr(names, "AGENT_PORT", ports.agent)
    monkeypatch.setattr(peers, "SILENT_SECONDS", 0)

    dropping, connect = set(), peers._connect

    async def connect_patiently(address, port):
        """Only a port that drops packets gets a short timeout, since this machine may be busy."""
        monkeypatch.setattr(peers, "_CONNECT_SECONDS", 0.05 if (address, port) in dropping else 30)
        return await connect(address, port)

    monkeypatch.setattr(peers, "_connect", connect_patiently)

    def listen(place, port, **options):
        return sockets.enter_context(socket.create_server((ADDRESSES[place], port), **options))

    def drop(place, port):
        dropping.add((ADDRESSES[place], port))
        listen(place, port, backlog=0)
        sockets.enter_context(socket.create_connection((ADDRESSES[place], port)))

    def seen_from(rank, size):
        lead = {"lead_address": ADDRESSES[0], "lead_port": ports.lead}
        return peers.Peers(Roster(round=1, size=size, rank=rank, peers=ADDRESSES[:size], **lead))

    with ExitStack() as sockets:
        yield SimpleNamespace(listen=listen, drop=drop, seen_from=seen_from, **vars(ports))


def probed(found, times=2):
    for _ in range(times):
        asyncio.run(found.probe())
    return found.failing, found.lost


def test_a_silent_peer_is_lost_once_it_has_failed_twice_and_until_work_goes_on(network):
    network.listen(1, network.agent)
    network.drop(2, network.agent)
    network.drop(2, network.lead)
    found = network.seen_from(0, size=3)
    assert probed(found, 1) == ([], None)
    assert probed(found, 1) == ([2], ADDRESSES[2])
    found.forget()
    assert probed(found, 0) == ([], None)


def test_a_firewall_that_closes_only_the_agents_port_is_no_broken_link(network):
    network.listen(0, network.lead)
    network.drop(2, network.agent)
    assert probed(network.seen_from(1, size=4)) == ([], None)


def test_a_lead_that_refuses_may_only_be_starting(network, monkeypatch):
    assert probed(network.seen_from(1, size=2)) == ([0], None)
    monkeypatch.setattr(peers, "_REFUSING_SECONDS", 0)
    assert probed(network.seen_from(1, size=2)) == ([0], ADDRESSES[0])


def test_a_peer_that_answered_and_now_refuses_is_failing(network):
    found = network.seen_from(0, size=2)
    with network.listen(1, network.agent):
        assert probed(found) == ([], None)
    assert probed(found) == ([1], None)


def test_in_a_large_split_the_reports_together_name_the_whole_of_the_other_side(monkeypatch):
    async def silence(*_):
        return TimeoutError()

    monkeypatch.setattr(peers, "_connect", silence)
    roster = Roster(round=1, size=99, rank=0, lead_address="a", lead_port=1, peers=["a"] * 99)
    named = [probed(peers.Peers(roster.but(rank=rank)))[0] for rank in range(30)]
    assert {len(each) for each in named} == {MAX_UNREACHABLE}
    assert set().union(*named) == set(range(99))


def test_a_peer_is_called_silent_after_one_probe_but_not_if_it_refuses(network):
    network.drop(1, network.agent)
    network.drop(1, network.lead)
    found = network.seen_from(2, size=3)
    assert (probed(found, times=1), found.silent) == (([], None), [1])
    found.forget()
    assert found.silent == []
