"""Starting torchrun for a round, and killing it with all that it started."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

from mptj_trainer.agent.judging.verdict import REAP_SECONDS
from mptj_trainer.agent.processes import torchrun
from mptj_trainer.ranks import strays

_POLL_SECONDS = 0.005


class Launcher:
    """torchrun's process. A thread starts it, since that blocks on the fork server's imports."""

    def __init__(self, launch_file: Path) -> None:
        self.error: Exception | None = None
        """Why the process could not be started."""
        self._process: BaseProcess | None = None
        threading.Thread(target=self._start, args=(launch_file,), daemon=True).start()

    @property
    def is_gone(self) -> bool:
        return not self._process.is_alive() if self._process else self.error is not None

    async def reap(self, any_connected: Callable[[], bool]) -> bool:
        """Kill the round's processes, and return whether all were gone within `REAP_SECONDS`.

        A rank's socket closes only as the rank exits, so no connection means no rank.
        """
        deadline, killed = time.monotonic() + REAP_SECONDS, set[int]()
        while True:
            process = self._process
            if process and process.pid:
                killed |= strays.kill(process.pid) if process.is_alive() else set()
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                with suppress(ChildProcessError):  # In a pod, orphans become this process's own.
                    while os.waitpid(-process.pid, os.WNOHANG)[0]:
                        pass
            if not (any_connected() or (process and process.is_alive()) or strays.any_left(killed)):
                return True
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)

    def _start(self, launch_file: Path) -> None:
        try:
            self._process = torchrun.start(launch_file)
        except Exception as error:
            self.error = error
