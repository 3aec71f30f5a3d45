"""One round on this worker: start torchrun, gather evidence until there is a verdict, and reap."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from mptj_api.protocol.down import Settings
from mptj_api.protocol.up import Ending
from mptj_api.reasons import Reason
from mptj_trainer.agent.judging.evidence import Evidence
from mptj_trainer.agent.judging.verdict import after_reaping, verdict
from mptj_trainer.agent.processes.streams import STDERR, STDOUT, StreamTail
from mptj_trainer.agent.program import Program
from mptj_trainer.agent.round import positions
from mptj_trainer.agent.round.bell import Bell
from mptj_trainer.agent.round.launcher import Launcher
from mptj_trainer.agent.round.peers import Peers
from mptj_trainer.agent.round.rank_socket import RankSocket
from mptj_trainer.ranks import cgroups
from mptj_trainer.ranks.channel import LAUNCHER, TELL_STACK, Launch, RankEvent, settings_line

_POLL_SECONDS = 0.02
_MAX_PAUSE_SECONDS = 1.0
_SURVEY_SECONDS = 0.5
_STACK_SECONDS = 10.0
_PROBE_AFTER_SECONDS = 1.0


class Supervisor:
    """Runs one round. It does the I/O, and leaves the decisions to `judging/`."""

    def __init__(
        self, program: Program, launch: Launch, on_event: Callable[[RankEvent], None]
    ) -> None:
        spec, roster = launch.assignment.any_spec(), launch.roster
        watchdog = program.watchdog(spec.recovery, roster.patient_until_step)
        self.evidence = Evidence(spec, launch.assignment.device, roster, watchdog)
        self.peers = Peers(roster)
        self.ranks_survived = False
        self.stderr = ""
        """The end of the ranks' stderr, once they are gone."""
        self._program, self._launch, self._on_event = program, launch, on_event
        self._socket = RankSocket(
            on_event=self._hear,
            on_hang_up=lambda rank: self.evidence.note_hang_up(rank, time.time()),
        )
        self._worked_at = time.monotonic()
        self._may_be_over = Bell()

    def stop(self, request: bytes) -> None:
        """Ask the ranks to save and end. A signal would give them 30 s, and no agreement."""
        self.evidence.stop_asked = True
        if request not in self._socket.told_to_all:
            self._socket.tell_all(request)

    def abort(self) -> None:
        self.evidence.abort_asked = True
        self._may_be_over.ring()

    def take_settings(self, settings: Settings) -> None:
        self.evidence.spec = settings.applied_to(self.evidence.spec)
        self.evidence.watchdog.recovery = self.evidence.spec.recovery
        self._socket.tell_all(settings_line(settings))

    async def run(self) -> Ending:
        with tempfile.TemporaryDirectory(prefix="mptj-", ignore_cleanup_errors=True) as folder:
            launch, launch_file = self._launch.write_in(Path(folder))
            stdout, stderr = (StreamTail(each, launch.pipe_path(each)) for each in (STDOUT, STDERR))
            server = await self._socket.serve(launch.socket_path)
            oom_kills, launcher = cgroups.oom_kills(), Launcher(launch_file)
            survey = asyncio.create_task(self._survey(launch))
            probing = asyncio.create_task(self.probe_peers())
            try:
                ending = await self._await_verdict(launcher, stderr, oom_kills)
                failing = self.peers.failing  # A late word of work would clear the list.
            finally:
                survey.cancel()
                probing.cancel()
                server.close()
                self.ranks_survived = not await launcher.reap(self._socket.any_connected)
                stdout.close()
                stderr.close()
                self.stderr = stderr.text
        if ending.echo and ending.reason is Reason.CRASHED and not self.evidence.has_begun:
            for _ in range(2):  # Ranks that can't connect fail at once, before any pause.
                await self.peers.probe()
            failing = self.peers.failing
        return after_reaping(
            ending, time.time(), ranks_survived=self.ranks_survived, failing_peers=failing
        )

    async def probe_peers(self) -> None:
        """Probe once as training begins, to learn who answers, and then while work has paused."""
        greeted, evidence = False, self.evidence
        while True:
            await asyncio.sleep(self.peers.pause_seconds)
            pause = min(_PROBE_AFTER_SECONDS, evidence.spec.recovery.stall_timeout_seconds / 4)
            if time.monotonic() - self._worked_at > pause or (evidence.has_begun and not greeted):
                greeted = evidence.has_begun
                await self.peers.probe()

    def _hear(self, event: RankEvent) -> None:
        self.evidence.hear(event)
        self.peers.have_met |= event.rank != LAUNCHER
        if event.worked:
            self._worked_at = time.monotonic()
            self.peers.forget()
        if event.ending:
            self._may_be_over.ring()
        self._on_event(event)

    async def _await_verdict(
        self, launcher: Launcher, stderr: StreamTail, earlier_oom_kills: int
    ) -> Ending:
        evidence = self.evidence
        while True:
            evidence.launcher_is_gone, evidence.launcher_error = launcher.is_gone, launcher.error
            evidence.lost_peer = self.peers.lost
            if evidence.endings or evidence.vanished_at or evidence.launcher_is_gone:
                evidence.oom_killed = cgroups.oom_kills() > earlier_oom_kills
            if any(ending.signal for ending in evidence.endings.values()):
                evidence.uncaught_exception = stderr.uncaught_exception()
            if ending := verdict(evidence, time.time(), self._program.explain):
                return ending
            before = time.monotonic()
            await self._may_be_over.wait(_POLL_SECONDS)
            # Time for which this process was itself held up says nothing about the ranks.
            evidence.watchdog.pass_time(min(time.monotonic() - before, _MAX_PAUSE_SECONDS))

    async def _survey(self, launch: Launch) -> None:
        """Read the ranks' stacks and positions early in a pause, before an abort changes them."""
        evidence, stacks_at = self.evidence, 0.0
        while not evidence.endings:
            ranks = sorted(evidence.connected_ranks) if evidence.watchdog.has_paused else []
            now = time.monotonic()
            if ranks and (self._worked_at > stacks_at or now - stacks_at > _STACK_SECONDS):
                stacks_at = now
                for rank in ranks:
                    self._socket.tell(rank, TELL_STACK)
            asked = (positions.ask(rank, launch.recorder_path(rank)) for rank in ranks)
            evidence.positions = [each for each in await asyncio.gather(*asked) if each]
            for position in evidence.positions:
                evidence.watchdog.hear_answer(position.rank)
            await asyncio.sleep(_SURVEY_SECONDS)
