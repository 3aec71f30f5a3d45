"""One round on this worker: start torchrun, listen to the ranks, and leave none behind."""

import asyncio
import os
import re
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

from mptj_api.protocol.down import Assignment, Roster, Settings
from mptj_api.protocol.up import Activity, Ending, Position, StorageWait
from mptj_api.reasons import Reason
from mptj_api.recovery.causes import blame, hung_rank
from mptj_trainer.agent.judging.culprits import Culprits
from mptj_trainer.agent.judging.watchdog import ScriptWatchdog, Stall, Watchdog
from mptj_trainer.agent.processes import torchrun
from mptj_trainer.agent.processes.streams import STDERR, STDOUT, StreamTail
from mptj_trainer.agent.round import positions
from mptj_trainer.agent.round.peers import Peers
from mptj_trainer.ranks import cgroups, strays
from mptj_trainer.ranks.channel import (
    LAUNCHER,
    MAX_EVENT_BYTES,
    STOP,
    TELL_STACK,
    Launch,
    RankEvent,
    settings_line,
    without_secrets,
)
from mptj_trainer.ranks.cuda_errors import CODE_MAY_CAUSE
from mptj_trainer.ranks.faults import RankDiedError, ending_for
from mptj_trainer.snapshot_buffers.buffers import SnapshotBuffers

REAP_SECONDS = 60
_POLL_SECONDS = 0.02
_REAP_POLL_SECONDS = 0.005
_MAX_PAUSE_SECONDS = 1.0
_SURVEY_SECONDS = 0.5
_STACK_SECONDS = 10.0
_PROBE_AFTER_SECONDS = 1.0
_ECHO_SECONDS = 0.2
"""After an echo: how long the real cause may take to show, if it is on this worker."""
_EXIT_SECONDS = 5.0
"""After a rank has exited with no ending: how long torchrun may take to say how."""
_CLEAN = (Reason.COMPLETED, Reason.STOPPED)


class Supervisor:
    def __init__(
        self,
        assignment: Assignment,
        roster: Roster,
        on_event: Callable[[RankEvent], None],
        buffers: SnapshotBuffers | None = None,
        preflight_seconds: float | None = None,
        early_seconds: float | None = None,
    ) -> None:
        self._buffers, self._preflight_seconds = buffers, preflight_seconds
        self._early_seconds = early_seconds
        self.roster = roster
        self.left_ranks_behind = False
        self.stderr = ""
        """The end of the ranks', once they are gone."""
        self._assignment, self._on_event = assignment, on_event
        self._spec = assignment.any_spec()
        self._watchdog = (
            ScriptWatchdog(self._spec.recovery)
            if self._spec.script
            else Watchdog(self._spec.recovery, roster.patient_until_step)
        )
        self._culprits = Culprits(assignment, roster)
        self._peers = Peers(roster)
        self._worked_at = time.monotonic()
        self._positions: dict[int, Position] = {}
        self._launcher: Future[BaseProcess] = Future()
        self._connected: dict[int, asyncio.StreamWriter] = {}
        self._endings: dict[int, Ending] = {}
        self._waits: dict[int, StorageWait] = {}
        self._vanished_at: float | None = None
        self._oom_kills = cgroups.oom_kills()
        self._stopping: list[bytes] = []
        self._new_settings = b""
        self._training = self._aborting = False

    @property
    def storage_wait(self) -> StorageWait | None:
        waits = (wait for wait in self._waits.values() if wait.seconds)
        return max(waits, key=lambda wait: wait.seconds, default=None)

    @property
    def silent_peers(self) -> list[int]:
        return self._peers.silent

    @property
    def one_rank_lags(self) -> bool:
        """Work had paused, with one of this worker's ranks behind all its others."""
        return hung_rank(list(self._positions.values())) is not None

    def stop(self, how: bytes = STOP) -> None:
        """Ask the ranks to save and end. A signal would give them 30 s, and no agreement."""
        if how not in self._stopping:
            self._stopping.append(how)
            self._tell_ranks(how)

    def take_settings(self, settings: Settings) -> None:
        self._spec, self._new_settings = settings.applied_to(self._spec), settings_line(settings)
        self._watchdog.follow(self._spec.recovery)
        self._tell_ranks(self._new_settings)

    def abort(self) -> None:
        self._aborting = True

    async def run(self) -> Ending:
        with tempfile.TemporaryDirectory(prefix="mptj-", ignore_cleanup_errors=True) as folder:
            socket_path, launch_file = Path(folder, "agent"), Path(folder, "launch.json")
            plan = Launch(
                assignment=self._assignment,
                roster=self.roster,
                socket_path=str(socket_path),
                buffers=self._buffers,
                preflight_seconds=self._preflight_seconds,
                early_seconds=self._early_seconds,
            )
            launch_file.write_text(plan.to_json())
            stdout, stderr = (StreamTail(each, plan.pipe_path(each)) for each in (STDOUT, STDERR))
            server = await asyncio.start_unix_server(
                self._listen, socket_path, limit=MAX_EVENT_BYTES
            )
            threading.Thread(target=self._start, args=(launch_file,), daemon=True).start()
            survey = asyncio.create_task(self._survey(plan))
            probing = asyncio.create_task(self.probe_peers())
            try:
                ending = self._with_evidence(await self._watch(), stderr)
                failing = self._peers.failing  # A late word of work would clear it.
            finally:
                survey.cancel()
                probing.cancel()
                server.close()
                await self._reap()
                stdout.close()
                stderr.close()
                self.stderr = stderr.text
        if self.left_ranks_behind and ending.reason is not Reason.COMPLETED:
            message = f"Ranks were still there {REAP_SECONDS} s after SIGKILL, as when a GPU hangs."
            return self._ending(Reason.GPU_FAULT, message)
        if ending.echo and ending.reason is Reason.CRASHED and not self._training:
            for _ in range(2):  # Ranks that can't connect fail at once, before any pause.
                await self._peers.probe()
            failing = self._peers.failing
        return ending.but(unreachable=ending.unreachable or failing) if ending.echo else ending

    def _tell_ranks(self, line: bytes) -> None:
        for writer in self._connected.values():
            writer.write(line)

    def _start(self, launch_file: Path) -> None:
        try:
            self._launcher.set_result(torchrun.start(launch_file))
        except Exception as error:
            self._launcher.set_exception(error)

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        rank = None
        with suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                event = RankEvent.model_validate_json(line)
                if rank is None:
                    rank = event.rank
                    self._connected[rank] = writer
                    writer.write(b"".join([self._new_settings, *self._stopping]))
                self._hear(event)
        writer.close()
        if rank is not None:
            del self._connected[rank]
            self._watchdog.forget(rank)
            if rank != LAUNCHER and rank not in self._endings:
                self._vanished_at = self._vanished_at or time.time()

    def _hear(self, event: RankEvent) -> None:
        self._watchdog.hear(event)
        self._culprits.hear(event)
        self._peers.have_met |= event.rank != LAUNCHER
        if event.worked:
            self._worked_at = time.monotonic()
            self._peers.forget()
        if event.storage:
            self._waits[event.rank] = event.storage
        self._training |= event.setup is not None or event.activity is Activity.RUNNING
        # Two threads of a rank may each find a fault, and one be the echo of the other.
        earlier = self._endings.get(event.rank)
        if event.ending and (earlier is None or earlier.echo):
            self._endings[event.rank] = event.ending
        self._on_event(event)

    async def _watch(self) -> Ending:
        while not (ending := self._verdict()):
            before = time.monotonic()
            await asyncio.sleep(_POLL_SECONDS)
            # Time for which this process was itself held up says nothing about the ranks.
            self._watchdog.pass_time(min(time.monotonic() - before, _MAX_PAUSE_SECONDS))
        return ending

    async def _survey(self, plan: Launch) -> None:
        """Read the ranks' counts of collectives early in a stall, before an abort changes them."""
        stacks_at = 0.0
        while not self._endings:
            ranks = sorted(self._connected.keys() - {LAUNCHER}) if self._watchdog.has_paused else []
            now = time.monotonic()
            if ranks and (self._worked_at > stacks_at or now - stacks_at > _STACK_SECONDS):
                stacks_at = now
                for rank in ranks:
                    self._connected[rank].write(TELL_STACK)
            asked = (positions.ask(rank, plan.recorder_path(rank)) for rank in ranks)
            self._positions = {p.rank: p for p in await asyncio.gather(*asked) if p}
            for rank in self._positions:
                self._watchdog.hear_answer(rank)
            await asyncio.sleep(_SURVEY_SECONDS)

    async def probe_peers(self) -> None:
        """Once as training begins, to learn who answers, and then only while work has paused."""
        greeted = False
        while True:
            await asyncio.sleep(self._peers.pause_seconds)
            pause = min(_PROBE_AFTER_SECONDS, self._spec.recovery.stall_timeout_seconds / 4)
            if time.monotonic() - self._worked_at > pause or (self._training and not greeted):
                greeted = self._training
                await self._peers.probe()

    def _with_evidence(self, ending: Ending, stderr: StreamTail) -> Ending:
        # Python's dump of the threads' stacks can itself crash, in the middle of an abort.
        if re.search("SIG(ABRT|SEGV)", ending.message) and (words := stderr.uncaught_exception()):
            death = RankDiedError(f"{ending.message} {words}")
            ending = ending_for(death, ending.round).but(time=ending.time)
        found = list(self._positions.values())
        if ending.echo and len(found) == self._spec.gpus_per_worker:
            ending = ending.but(position=min(found, key=lambda position: position.counts))
            whole_world = self.roster.size == 1 and ending.reason is Reason.STALLED
            if whole_world and (hung := hung_rank(found)):
                ending = blame(ending, hung)
            elif whole_world:
                ending = ending.but(echo=False)
        return self._of_script(ending) if self._spec.script else self._culprits.name_in(ending)

    def _of_script(self, ending: Ending) -> Ending:
        """No optimisation of ours is behind it, and no node if its own code may be."""
        is_doubtful = self._assignment.device == "cpu" or CODE_MAY_CAUSE.search(ending.message)
        is_crash = ending.reason is Reason.GPU_FAULT and is_doubtful
        if is_doubtful:
            ending = ending.but(bad_peer_access=None)
        return ending.but(
            possible_culprits=[], reason=Reason.CRASHED if is_crash else ending.reason
        )

    def _verdict(self) -> Ending | None:
        clean = [ending for ending in self._endings.values() if ending.reason in _CLEAN]
        if clean and (self._aborting or self._connected.keys() <= {LAUNCHER}):
            return clean[0]
        if not clean and (self._vanished_at or self._endings or self._launcher_is_gone()):
            return self._fault()
        if self._aborting:
            # A peer's watchdog may have been first, while the cause is here.
            frozen = self._watchdog.frozen(self._watchdog.frozen_seconds / 2)
            return self._stalled(frozen) if frozen else self._ending(Reason.ABORTED, echo=True)
        if self._stopping and not self._training and not clean:
            if self._spec.script and self.roster.size > 1:
                return self._ending(Reason.ABORTED, echo=True)  # Or peers would wait for its ranks.
            return self._ending(Reason.STOPPED)  # There is nothing to save yet.
        if not clean and (address := self._peers.lost):
            message = f"Work has stopped, and the worker at {address} can't be reached."
            return self._ending(Reason.UNREACHABLE, message, echo=True)
        if stall := self._watchdog.stall():
            return clean[0] if clean else self._stalled(stall)
        return self._storage_timed_out()

    def _storage_timed_out(self) -> Ending | None:
        wait = self.storage_wait
        limit = self._spec.recovery.storage_timeout_seconds
        if wait is None or wait.seconds < limit:
            return None
        message = f"Storage was away for {limit} s (recovery.storageTimeoutSeconds). {wait.message}"
        return self._ending(Reason.STORAGE_UNAVAILABLE, message, since=time.time() - wait.seconds)

    def _fault(self) -> Ending | None:
        """The first real error on this worker, once it has had time to show.

        A bad peer access may only echo a sibling's death, which can take seconds to show.
        """
        endings = self._endings.values()
        first = min(endings, key=lambda e: (e.echo, bool(e.bad_peer_access), e.time), default=None)
        if first and not (first.echo or first.bad_peer_access):
            return self._death(first) if first is self._endings.get(LAUNCHER) else first
        if self._vanished_at:
            overdue = time.time() - self._vanished_at > _EXIT_SECONDS
            unexplained = self._ending(Reason.CRASHED, "A rank exited without reporting why.")
            return self._death(unexplained) if overdue or self._launcher_is_gone() else None
        if first:
            may_be_dying = first.bad_peer_access and len(endings) < self._spec.gpus_per_worker
            patience = _EXIT_SECONDS if may_be_dying else _ECHO_SECONDS
            return first if time.time() - first.time > patience else None
        error = self._launcher.exception()
        message = f"torchrun did not start: {error!r}" if error else "torchrun was killed."
        return self._death(self._ending(Reason.CRASHED, message))

    def _death(self, ending: Ending) -> Ending:
        if cgroups.oom_kills() > self._oom_kills:
            message = f"{ending.message} The host ran out of memory."
            ending = self._ending(Reason.OUT_OF_MEMORY, message).but(host_memory=True)
        return ending.but(time=self._vanished_at or ending.time)

    def _stalled(self, stall: Stall) -> Ending:
        since = time.time() - stall.seconds
        ending = self._ending(Reason.STALLED, stall.message, since=since, echo=not stall.frozen)
        return ending.but(stalled_early_at_step=stall.early_at_step)

    def _ending(
        self, reason: Reason, message: str = "", *, since: float | None = None, echo: bool = False
    ) -> Ending:
        began, message = since or time.time(), without_secrets(message)
        return Ending(
            round=self.roster.round, reason=reason, message=message, time=began, echo=echo
        )

    def _process(self) -> BaseProcess | None:
        started = self._launcher.done() and not self._launcher.exception()
        return self._launcher.result() if started else None

    def _launcher_is_gone(self) -> bool:
        process = self._process()
        return self._launcher.done() and (process is None or not process.is_alive())

    async def _reap(self) -> None:
        """A process's socket closes only as it exits, so no connection means no process."""
        deadline, killed = time.monotonic() + REAP_SECONDS, set[int]()
        while True:
            process = self._process()
            if process and process.pid:
                killed |= strays.kill(process.pid) if process.is_alive() else set()
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                with suppress(ChildProcessError):  # In a pod, orphans become this process's own.
                    while os.waitpid(-process.pid, os.WNOHANG)[0]:
                        pass
            if not (self._connected or (process and process.is_alive()) or strays.any_left(killed)):
                return
            if time.monotonic() > deadline:
                self.left_ranks_behind = True
                return
            await asyncio.sleep(_REAP_POLL_SECONDS)
