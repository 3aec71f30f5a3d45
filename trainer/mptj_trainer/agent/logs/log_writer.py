"""Writing logs to the output folder, in threads that nothing has to wait for."""

import asyncio
import json
import logging
import posixpath
import random
import re
import threading
import time
from contextlib import suppress
from dataclasses import replace

from mptj_api.protocol.down import Assignment
from mptj_trainer.ranks.channel import without_secrets
from mptj_trainer.stores.backends import listings
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.run_folder import FENCES, latest_fence_file

KEPT_ROUNDS = 20
"""No fewer than status lists, since it may point to any log of those."""
FINISH_SECONDS = 10.0
_AT_ONCE = 4
_TRIES = 3
_PAUSE_SECONDS = 0.5
_POLL_SECONDS = 0.02
_REMOVED_AT_ONCE = 8
"""Every worker of a round may be pruning, so each takes only some."""
_LOG = re.compile(r".{1,8}-round-\d+-worker-\d+\.log")

log = logging.getLogger("mptj")


class NotOurFolderError(Exception):
    """The output folder is away, or another job has it."""


class LogWriter:
    def __init__(self, assignment: Assignment) -> None:
        self.written: set[str] = set()
        spec = assignment.any_spec()
        self._job, self._uri, self._has_fences = assignment.uid, spec.output.uri, not spec.script
        self._threads: list[threading.Thread] = []

    def begin(self, name: str, text: str) -> bool:
        """False if earlier writes still hang, or the pod may have no more threads."""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) >= _AT_ONCE:
            return False
        self._threads.append(threading.Thread(target=self._write, args=(name, text), daemon=True))
        try:
            self._threads[-1].start()
        except RuntimeError:
            return False
        return True

    async def finish(self) -> None:
        deadline = time.monotonic() + FINISH_SECONDS
        while any(thread.is_alive() for thread in self._threads) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    def _write(self, name: str, text: str) -> None:
        folder_name, file_name = posixpath.split(name)
        for tries_left in reversed(range(_TRIES)):
            try:
                output = Folder.at(self._uri)
                logs = replace(output, guard=self._check) / folder_name
                logs.write(file_name, text.encode(errors="replace"))
            except Exception as error:
                if not tries_left:
                    log.warning("%s", without_secrets(f"{name} was not written: {error!r}"))
                    return
                time.sleep(_PAUSE_SECONDS)
            else:
                break
        self.written.add(name)
        with suppress(Exception):  # The next log's turn will come.
            _prune(logs, self._job)

    def _check(self) -> None:
        """Any round of this job will do, since the next may well have begun."""
        if not self._has_fences:
            return
        fences = Folder.at(self._uri) / FENCES
        latest = latest_fence_file(fences.names())
        if not latest or json.loads(fences.read(latest))["job"] != self._job:
            raise NotOurFolderError(f"{self._uri} is missing, unmounted or another job's.")


def _prune(logs: Folder, job: str) -> None:
    """Only rounds that left a log count. Those of earlier jobs go first."""
    entries = listings.inside(logs.filesystem, logs.path)
    times = {
        posixpath.basename(path): entry.get("mtime", entry.get("LastModified"))
        for path, entry in entries.items()
        if _LOG.fullmatch(posixpath.basename(path))
    }
    names = sorted(times, key=lambda name: (name.startswith(job[:8]), times[name], name))
    rounds = {name: name.rpartition("-worker-")[0] for name in reversed(names)}
    kept = list(dict.fromkeys(rounds.values()))[:KEPT_ROUNDS]
    spare = [name for name in names if rounds[name] not in kept]
    for name in random.sample(spare, min(len(spare), _REMOVED_AT_ONCE)):
        logs.remove(name)
