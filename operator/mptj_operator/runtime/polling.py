"""Polling workers for their reports, outside any pass over a job. A poll carries a new roster."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

import aiohttp
from pydantic import ValidationError

from mptj_api import names
from mptj_api.protocol import proofs
from mptj_api.protocol.down import Roster
from mptj_api.protocol.up import MAX_REPORT_BYTES, Report
from mptj_operator.runtime.metrics import REPORT_POLLS
from mptj_operator.state.job import Key
from mptj_operator.state.observation import Contact

TIMEOUT_SECONDS = 5
_SILENT_TIMEOUT_SECONDS = 2
MAX_BODY_BYTES = 8 * MAX_REPORT_BYTES
_FIRST_INTERVAL = 0.05
_ENDING_INTERVAL = 0.5
_FOLLOWER_SLOWDOWN = 5
"""Only the lead's report is needed often: any worker tells at once of its round's end."""
MOST_HELD = 2000
"""Requests for news, over all jobs. A worker beyond them tells through its pod's readiness."""
_HELD_SECONDS = 90
_HELD_GAP_SECONDS = 1
_JOBS_AT_FULL_RATE = 250


class Target(NamedTuple):
    """A worker to poll. Any change to it is a reason to ask at once."""

    address: str
    """Empty once the pod is dead, when it may be another's. The last report is kept."""
    token: str
    """Empty for a pod that was made with none, whose answers need no proof."""
    round: int
    lead: bool
    ready: bool
    ending: bool
    silent_to_peers: bool
    """A peer can't reach the worker."""
    roster: Roster | None = None


class InvalidAnswerError(Exception):
    def __init__(self, problem: str, claimed_version: int | None = None) -> None:
        super().__init__(problem)
        self.claimed_version = claimed_version


async def ask(
    session: aiohttp.ClientSession, target: Target, path: str, told: bytes = b""
) -> bytes:
    """Ask an agent, and return its proved answer.

    A user's code answers, or a stranger at a dead worker's address. So the size is limited, and no
    redirect is followed.
    """
    host = f"[{target.address}]" if ":" in target.address else target.address
    url = f"http://{host}:{names.AGENT_PORT}{path}"
    sent = proofs.of_request(target.token, path, told)
    headers = {proofs.HEADER: sent}
    async with session.get(
        url, headers=headers, data=told or None, allow_redirects=False
    ) as response:
        if response.status != 200:
            raise InvalidAnswerError(f"it answers with HTTP {response.status}")
        body = b""
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise InvalidAnswerError("its report is too long")
    proof = response.headers.get(proofs.HEADER, "")
    if target.token and not proofs.is_answer(target.token, sent, body, proof):
        claim = _read(body)
        version = claim.version if claim else None
        raise InvalidAnswerError("its answer is not proved to be the pod's", version)
    return body


async def fetch(
    session: aiohttp.ClientSession, target: Target, roster: Roster | None = None
) -> Report:
    """Fetch an agent's report. A roster goes in the request's body, so it costs no connection."""
    told = roster.to_json().encode() if roster else b""
    async with asyncio.timeout(TIMEOUT_SECONDS):
        report = _read(await ask(session, target, names.REPORT_PATH, told))
    if report is None:
        raise InvalidAnswerError("its answer is not a report")
    return report


def _read(body: bytes) -> Report | None:
    try:
        return Report.model_validate_json(body)
    except ValidationError:
        return None


def open_session() -> aiohttp.ClientSession:
    # Idle connections to all workers would cost more than making each anew.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(
        connector=connector, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
    )


def _news(contact: Contact) -> object:
    """What the planner must hear of at once. The rest is progress."""
    report = contact.report
    told = report and (report.round, report.setup, report.checkpoint, report.warning, report.ending)
    begun = report and (report.step is None, report.progress is None, report.startup_seconds)
    troubles = report and (bool(report.storage), report.silent, report.snapshot_trouble)
    failure = contact.failing_since, contact.claimed_version
    return told, begun, troubles, report and report.suspect_steps, failure


def _has_ended(target: Target, contact: Contact | None) -> bool:
    """Whether the last report has the ending of the target's round. News of that needs no poll."""
    ending = contact.report.ending if contact and contact.report else None
    return ending is not None and ending.round == target.round


@dataclass
class _Watch:
    target: Target
    nudge: asyncio.Event
    task: asyncio.Task[None]
    listening: asyncio.Task[bool] | None = None
    listened_at: float = 0
    limit: asyncio.Timeout | None = None
    """The time limit of the poll under way."""
    delivered: Roster | None = None

    def aim_at(self, target: Target, contact: Contact | None) -> None:
        only_readiness = self.target._replace(ready=target.ready) == target
        self.target = target
        if not (only_readiness and _has_ended(target, contact)):
            self.nudge.set()
        self.hasten()

    def hasten(self) -> None:
        if self.limit and self.target.silent_to_peers and self.limit.when() is None:
            self.limit.reschedule(asyncio.get_running_loop().time() + _SILENT_TIMEOUT_SECONDS)

    def cancel(self) -> None:
        for task in filter(None, (self.task, self.listening)):
            task.cancel()


class Poller:
    def __init__(
        self, session: aiohttp.ClientSession, interval: float, heard: Callable[[Key, bool], None]
    ) -> None:
        """`heard` is called when a job's reports change, with whether the change is urgent."""
        self.contacts: dict[str, Contact] = {}
        """By the pod's UID."""
        self._session = session
        self._interval = interval
        self._heard = heard
        self._held = asyncio.Semaphore(MOST_HELD)
        self._watches: dict[Key, dict[str, _Watch]] = {}

    @property
    def jobs(self) -> int:
        return len(self._watches)

    @property
    def _stretch(self) -> float:
        """Routine polls slow down by this factor, to bound their total rate."""
        return max(1, self.jobs / _JOBS_AT_FULL_RATE)

    def track(self, key: Key, targets: Mapping[str, Target]) -> None:
        """Poll these workers of a job, by UID, and no others."""
        watches = self._watches.setdefault(key, {})
        for uid in watches.keys() - targets.keys():
            watches.pop(uid).cancel()
            self.contacts.pop(uid, None)
        for uid, target in targets.items():
            if uid not in watches:
                task = asyncio.create_task(self._follow(key, uid))
                watches[uid] = _Watch(target, asyncio.Event(), task)
            elif watches[uid].target != target:
                watches[uid].aim_at(target, self.contacts.get(uid))
        if not watches:
            del self._watches[key]

    def stop(self) -> None:
        for key in list(self._watches):
            self.track(key, {})

    async def _follow(self, key: Key, uid: str) -> None:
        watch = self._watches[key][uid]
        haste = _FIRST_INTERVAL
        while watch.target.address:
            if watch.nudge.is_set():
                watch.nudge.clear()
                haste = _FIRST_INTERVAL
            old = self.contacts.get(uid)
            new = self.contacts[uid] = await self._poll(watch, old or Contact())
            self._keep_listening(uid, watch, new)
            if old is None or _news(old) != _news(new):
                self._heard(key, True)
            elif old.report != new.report:
                self._heard(key, False)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._pause(watch, new, haste)):
                    await watch.nudge.wait()
            haste = min(haste * 2, self._interval * self._stretch)
        self.contacts.setdefault(uid, Contact())

    def _keep_listening(self, uid: str, watch: _Watch, contact: Contact) -> None:
        report, last = contact.report, watch.listening
        quiet = (
            report and report.round == watch.target.round and not (report.ending or report.silent)
        )
        may = last is None or (last.done() and last.result())
        if quiet and may and not contact.failing_since:
            watch.listening = asyncio.create_task(self._listen(uid, watch))

    async def _listen(self, uid: str, watch: _Watch) -> bool:
        """Hold a request that the agent answers when it has news. False if the agent won't."""
        # Whatever the pod does, this is no busy loop.
        await asyncio.sleep(watch.listened_at + _HELD_GAP_SECONDS - time.monotonic())
        watch.listened_at = time.monotonic()
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with self._held, asyncio.timeout(_HELD_SECONDS):
                if not watch.target.address:
                    return False
                try:
                    await ask(self._session, watch.target, names.NEWS_PATH)
                except InvalidAnswerError:
                    return False
        if not _has_ended(watch.target, self.contacts.get(uid)):
            watch.nudge.set()
        return True

    def _pause(self, watch: _Watch, contact: Contact, haste: float) -> float:
        target, report, ended = watch.target, contact.report, _has_ended(watch.target, contact)
        if target.ending and not ended:
            return min(haste, _ENDING_INTERVAL)
        behind = report and report.round < target.round  # Its pod may never have seemed unready.
        if behind or not (ended or target.ready) or contact.failing_since:
            return haste
        slowdown = 1 if target.lead else _FOLLOWER_SLOWDOWN
        return self._interval * self._stretch * slowdown * random.uniform(0.8, 1)

    async def _poll(self, watch: _Watch, old: Contact) -> Contact:
        claimed_version, roster = None, watch.target.roster
        news = None if roster == watch.delivered else roster
        try:
            async with asyncio.timeout(None) as watch.limit:
                watch.hasten()
                report = await fetch(self._session, watch.target, news)
        except InvalidAnswerError as error:
            result, problem, claimed_version = "invalid", str(error), error.claimed_version
        except TimeoutError:
            result, problem = "unreachable", "it does not answer in time"
        except (aiohttp.ClientError, OSError):
            result, problem = "unreachable", "the connection fails"
        else:
            REPORT_POLLS.labels("ok").inc()
            watch.delivered = roster
            return Contact(report, datetime.now(UTC))
        finally:
            watch.limit = None
        REPORT_POLLS.labels(result).inc()
        since = old.failing_since or datetime.now(UTC)
        return replace(old, failing_since=since, error=problem, claimed_version=claimed_version)
