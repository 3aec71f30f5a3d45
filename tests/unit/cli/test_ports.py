import socket
from contextlib import ExitStack

import pytest

from mptj_cli.run.local_job import LOOPBACK, _reserved_port


def test_a_port_that_is_taken_at_another_address_is_not_chosen():
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.2", 0))) for _ in range(200)]
        taken = {each.getsockname()[1] for each in held}
        for _ in range(2000):
            with _reserved_port() as port:
                assert port not in taken


def test_a_rounds_port_is_held_until_the_launcher_listens():
    with _reserved_port() as port, socket.socket() as other:
        with pytest.raises(OSError, match="in use"):
            other.bind((LOOPBACK, port))
        socket.create_server((LOOPBACK, port)).close()
