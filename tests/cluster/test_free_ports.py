"""Test processes that run side by side never get the same port."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster.machine import daemon
from tests.cluster.machine.commands import run

ASK = "from tests.cluster.machine.daemon import free_ports; print(free_ports(200))"


def test_processes_that_ask_at_once_get_different_ports(tmp_path):
    env = {"PYTHONPATH": str(Path(__file__).parents[2]), "XDG_CACHE_HOME": str(tmp_path)}
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda _: run(sys.executable, "-c", ASK, env=env).stdout, range(3))
    ports = {port for answer in answers for port in json.loads(answer)}
    assert len(ports) == 600
    assert max(ports) < 32768, "where Linux's ephemeral ports begin"


def test_a_port_in_use_at_another_address_is_passed_over(monkeypatch, tmp_path):
    first, taken, last = daemon.free_ports(3)
    monkeypatch.setattr(daemon, "_PORTS", range(min(first, last), max(first, last) + 1))
    monkeypatch.setattr(daemon, "_LAST_PORT", tmp_path / "last-port")
    with socket.create_server(("127.0.0.2", taken)):
        assert taken not in [daemon.free_ports(1)[0] for _ in range(5)]
