import socket
from contextlib import ExitStack

from mptj_cli.run.local_job import _free_port


def test_a_port_that_is_taken_at_another_address_is_not_free():
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.2", 0))) for _ in range(200)]
        taken = {each.getsockname()[1] for each in held}
        assert taken.isdisjoint(_free_port() for _ in range(2000))
