"""Long-running processes that any later process can find and stop, and ports for them."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.machine.cache import CACHE, locked
from tests.cluster.machine.commands import ClusterError
from tests.cluster.machine.waiting import wait_for

_PORTS = range(12000, 29000)
"""Below the rounds' rendezvous ports, and those that the kernel gives to outgoing connections."""
_LAST_PORT = CACHE / "last-port"
_children: dict[int, subprocess.Popen[bytes]] = {}


@dataclass(frozen=True)
class Daemon:
    """A process known by `<name>.pid` in `folder`, that logs to `<name>.log` beside it."""

    folder: Path
    name: str
    detached: bool = False
    """Whether it outlives the process that starts it."""

    @property
    def log(self) -> Path:
        return self.folder / f"{self.name}.log"

    @property
    def _pid_file(self) -> Path:
        return self.folder / f"{self.name}.pid"

    @property
    def pid(self) -> int | None:
        """Its process id, while it runs."""
        try:
            pid, birth = self._pid_file.read_text().split()
        except (FileNotFoundError, ValueError):
            return None
        return int(pid) if _birth(int(pid)) == birth else None

    def start(
        self, *command: object, env: Mapping[str, str] | None = None, pass_fds: Sequence[int] = ()
    ) -> None:
        if self.pid:
            raise ClusterError(f"{self.name} already runs in {self.folder}; stop it first")
        # The death signal follows the starting thread, so only the main thread may ask for it.
        if not self.detached and threading.current_thread() is threading.main_thread():
            command = ("setpriv", "--pdeathsig", "KILL", *command)
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log:
            child = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={"PATH": os.environ["PATH"], "HOME": str(self.folder), **(env or {})},
                pass_fds=pass_fds,
                start_new_session=True,
            )
        _children[child.pid] = child
        self._pid_file.write_text(f"{child.pid} {_birth(child.pid)}")

    def wait_until(self, ready: Callable[[], object], timeout: float = 120) -> None:
        """Wait for `ready`, but fail as soon as the process exits."""

        def check() -> object:
            if not self.pid:
                raise ClusterError(f"{self.name} has exited. {self._log_tail()}")
            return ready()

        wait_for(f"{self.name} to be ready", check, timeout, explain=self._log_tail)

    def stop(self) -> None:
        if pid := self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            wait_for(f"{self.name} to exit", lambda: not self.pid, interval=0.02)
            if child := _children.pop(pid, None):
                child.wait()
        self._pid_file.unlink(missing_ok=True)

    def _log_tail(self) -> str:
        return f"{self.log} ends with:\n{self.log.read_text(errors='replace')[-3000:]}"


def _birth(pid: int) -> str | None:
    """What tells a live process from all others that have had its id; None once it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    state, threads, start_ticks = fields[0], fields[17], fields[19]
    if state == "Z" and threads == "1":
        return None
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{start_ticks}"


def free_ports(count: int) -> list[int]:
    """Return distinct ports that are free at every address, as torch's store needs.

    Nothing listens on them yet. All processes take their ports in turn from one range, so a port is
    given out again only after every other port of that range.
    """
    with locked(_LAST_PORT):
        last = int(_LAST_PORT.read_text() or 0) if _LAST_PORT.exists() else 0
        turn = itertools.chain(range(max(last + 1, _PORTS.start), _PORTS.stop), _PORTS)
        ports = list(itertools.islice(filter(_is_free, turn), count))
        _LAST_PORT.write_text(str(ports[-1]))
    return ports


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
