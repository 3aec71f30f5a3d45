"""The agent in a pod: it follows the operator's rosters, and serves reports over HTTP."""

import asyncio
import logging
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from mptj_api import names
from mptj_api.protocol import proofs
from mptj_api.protocol.down import Assignment
from mptj_api.protocol.up import Report
from mptj_api.reasons import Reason
from mptj_trainer.agent.logs.lines import Narrator
from mptj_trainer.agent.processes import fork_server
from mptj_trainer.agent.rosters import Rosters
from mptj_trainer.agent.round.bell import Bell
from mptj_trainer.agent.worker import Worker
from mptj_trainer.ranks.channel import LEAVE, RankEvent

IDLE_SECONDS = 600
_POLL_SECONDS = 0.02
_LINGER_SECONDS = 1.0
_HOLD_SECONDS = 60
_PROBES = (names.READY_PATH, names.WARM_PATH)
"""The only paths that anyone may ask for. Their answers are a status code alone."""

log = logging.getLogger("mptj")


@dataclass(frozen=True)
class Surroundings:
    """What the pod gives the agent."""

    info_dir: Path = Path(names.POD_INFO_DIR)
    termination_message: Path = Path(names.TERMINATION_MESSAGE_PATH)
    host: str | None = None
    port: int = names.AGENT_PORT


class PodAgent:
    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._narrator = Narrator()
        text = (surroundings.info_dir / names.ASSIGNMENT_FILE).read_text()
        self._assignment = Assignment.model_validate_json(text)
        self._token = (surroundings.info_dir / names.TOKEN_FILE).read_text()
        self._doorkeeper = proofs.Doorkeeper(self._token)
        self._worker = Worker(self._assignment, self._tell)
        self._rosters = Rosters(surroundings.info_dir / names.ROSTER_FILE)
        self._roster_came = Bell()
        self._terminating = self._dismissed = False
        self._served: Report | None = None
        self._warming = threading.Thread(target=fork_server.wait_until_warm, daemon=True)
        self._check_is_due = self._assignment.checks_early

    async def run(self) -> int:
        """Serve until there is no more to do, and return the exit code."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._terminate)
        self._warming.start()
        app = web.Application(middlewares=[self._guard])
        app.router.add_get(names.REPORT_PATH, self._report)
        app.router.add_get(names.READY_PATH, self._ready)
        app.router.add_get(names.WARM_PATH, self._warm)
        app.router.add_get(names.NEWS_PATH, self._news)
        server = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await server.setup()
        await web.TCPSite(server, self._surroundings.host, self._surroundings.port).start()
        try:
            if await self._check_while_waiting():
                self._check_is_due = False  # A faulty pod is never warm, so no round ends for it.
                await self._follow_rosters()
        finally:
            self._worker.abort()
            await self._worker.wait()
            self._write_last_report()
            await asyncio.gather(self._linger(), self._worker.leave())
            self._write_last_report()
            await server.cleanup()
        return self._exit_code()

    def _exit_code(self) -> int:
        ending = self._worker.report.ending
        completed = ending and ending.reason is Reason.COMPLETED
        if self._assignment.fails_if_terminated and not (completed or self._dismissed):
            return 128 + signal.SIGTERM if self._terminating else 1
        failed = ending and ending.reason not in (Reason.COMPLETED, Reason.STOPPED)
        return 1 if failed and not self._terminating else 0

    async def _check_while_waiting(self) -> bool:
        """Check the devices if no roster comes during the imports. Return False for a fault."""
        while self._check_is_due and not (self._terminating or self._rosters.newest()):
            if not self._warming.is_alive():
                seconds, fault = await self._worker.check_devices(lambda: not self._terminating)
                if fault:
                    log.info("Failed the preflight: %s. %s", fault.reason, fault.message)
                elif seconds is not None:
                    log.info(
                        "Each device passed the preflight's product, in %.3g ms", seconds * 1e3
                    )
                return fault is None
            await asyncio.sleep(_POLL_SECONDS)
        return True

    async def _follow_rosters(self) -> None:
        worker, told, idle_since = self._worker, None, time.monotonic()
        followed = None
        while True:
            if (roster := self._rosters.newest()) and roster is not followed:
                followed = roster
                worker.take_settings(roster)
                if roster.exit:
                    self._dismissed = True
                    return
                if roster.round > worker.report.round and not self._terminating:
                    log.info(
                        "Round %d: worker %d of %d", roster.round, roster.rank + 1, roster.size
                    )
                if roster.round <= worker.report.round or not self._terminating:
                    await worker.follow(roster)
            if self._terminating:
                worker.stop(LEAVE)
            ending = worker.report.ending
            if ending and ending is not told:
                told, idle_since = ending, time.monotonic()
                log.info("Round %d ended: %s. %s", ending.round, ending.reason, ending.message)
            if not worker.busy and (self._terminating or worker.broken):
                return
            if ending and ending.reason is Reason.COMPLETED:
                return
            if ending and time.monotonic() - idle_since > IDLE_SECONDS:
                log.info("No new round for %d s: giving the GPUs back", IDLE_SECONDS)
                return
            await self._roster_came.wait(_POLL_SECONDS)

    def _write_last_report(self) -> None:
        last = self._worker.report.but(stored_snapshot=self._worker.holder.stored)
        self._surroundings.termination_message.write_text(last.as_termination_message())

    async def _linger(self) -> None:
        """Stay for a poll to fetch the ending. Peers wait for it, and the kubelet is slower."""
        report, deadline = self._worker.report, time.monotonic() + _LINGER_SECONDS
        awaited = self._terminating and report.ending
        while awaited and self._served is not report and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    def _terminate(self) -> None:
        log.info("Asked to terminate: saving first")
        self._terminating = True
        self._worker.holder.expect_to_leave()

    def _tell(self, event: RankEvent) -> None:
        for line in self._narrator.everything(event):
            log.info("%s", line)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Serve only the operator, but for the probes, and prove that the answer is this pod's."""
        if request.path in _PROBES:
            return await handler(request)
        proof = request.headers.get(proofs.HEADER, "")
        if not self._doorkeeper.admits(request.path, await request.read(), proof):
            raise web.HTTPForbidden(text="Only the operator may ask. See the job's status.\n")
        answer = await handler(request)
        assert isinstance(answer, web.Response)
        body = answer.body or b""
        assert isinstance(body, bytes)
        answer.headers[proofs.HEADER] = proofs.of_answer(self._token, proof, body)
        return answer

    async def _report(self, request: web.Request) -> web.Response:
        if sent := await request.read():
            self._rosters.take_sent(sent)
            self._roster_came.ring()
        self._served = self._worker.report
        report = self._served.but(silent=self._worker.silent_peers or None)
        return web.json_response(text=report.to_json())

    async def _news(self, _request: web.Request) -> web.Response:
        """Answer only when there is a reason to ask for the report at once, or after a while."""
        worker, deadline = self._worker, time.monotonic() + _HOLD_SECONDS
        while worker.busy and not worker.silent_peers and time.monotonic() < deadline:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await worker.wait()
        return web.Response()

    async def _warm(self, _request: web.Request) -> web.Response:
        return web.Response(status=503 if self._warming.is_alive() or self._check_is_due else 200)

    async def _ready(self, _request: web.Request) -> web.Response:
        return web.Response(status=200 if self._worker.busy else 503)
