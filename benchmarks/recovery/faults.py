"""One seeded series of faults, dealt to both jobs in turn."""

import random
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice

from benchmarks.recovery.jobs import MIN_WORKERS, WORKERS, Contender, OperatorJob, PlainJob
from benchmarks.recovery.timeline import Pause
from tests.cluster.local_cluster import LocalCluster

MINUTE = 60
_TO_RECOVER_SECONDS = 25
_LATEST_SECONDS = 6
"""A fault is late by up to a checkpoint interval or so, to fall anywhere in one."""


class Kind(StrEnum):
    SCALE_DOWN = "a scale-down"
    EVICTION = "an eviction"
    CRASH = "a crashed rank"
    SCALE_UP = "a scale-up"


@dataclass(frozen=True)
class Fault:
    kind: Kind
    rank: int
    lateness: float
    """From 0 to 1."""


@dataclass(frozen=True)
class Blow:
    """A fault that a job took, from when it struck until the job trained at full size again."""

    job: Contender
    kind: Kind
    start: float
    end: float


@dataclass(frozen=True)
class Span:
    """Where each job's timed run ended, and what the operator then gave as its goodput."""

    ends: dict[Contender, float]
    own_goodput: float


def faults(seed: int) -> Iterator[Fault]:
    """Each four are a crash, an eviction, and a scale-down that the next fault takes back."""
    chance = random.Random(seed)
    groups = [[Kind.CRASH], [Kind.EVICTION], [Kind.SCALE_DOWN, Kind.SCALE_UP]]
    while True:
        for group in chance.sample(groups, len(groups)):
            for kind in group:
                yield Fault(kind, chance.randrange(WORKERS), chance.random())


def _sleep_until(moment: float) -> None:
    time.sleep(max(moment - time.time(), 0))


class Trial:
    """Only one job starts or recovers at a time, so that neither slows the other's recovery."""

    def __init__(self, cluster: LocalCluster, seed: int) -> None:
        self.ours, self.theirs = OperatorJob(cluster, "ours"), PlainJob(cluster, "plain")
        self.jobs = (self.ours, self.theirs)
        self._faults = faults(seed)
        self._blows: list[Blow] = []
        self._started = False

    def one_fault_a_minute(self, minutes: int) -> Span:
        """From the jobs' start. On a machine too slow to keep time, the runs get longer."""
        began = self._start(MINUTE / 2)
        ends: dict[Contender, float] = {}
        own_goodput = 0.0
        for minute, fault in enumerate(islice(self._faults, minutes), 1):
            for job in self.jobs:
                minute_ends = began[job] + minute * MINUTE
                _sleep_until(minute_ends - _TO_RECOVER_SECONDS + fault.lateness * _LATEST_SECONDS)
                self._strike(job, fault)
                if minute == minutes:
                    _sleep_until(minute_ends)
                    ends[job] = time.time()
                    if job is self.ours:
                        own_goodput = self.ours.own_goodput()
        return Span(ends, own_goodput)

    def until_each_kind(self, kinds: Sequence[Kind], repeats: int) -> None:
        """Go on, without waiting, until the jobs have had so many faults of each of these kinds."""
        if not self._started:
            self._start(0)
        while short := [kind for kind in kinds if len(self.pauses(self.ours, kind)) < repeats]:
            fault = next(self._faults)
            if fault.kind in short or (fault.kind is Kind.SCALE_UP and self.ours.workers < WORKERS):
                for job in self.jobs:
                    time.sleep(fault.lateness)
                    self._strike(job, fault)

    def pauses(self, job: Contender, kind: Kind) -> list[list[Pause]]:
        """For each such fault, its pause and then any in which a replacement was taken in."""
        timeline = job.timeline()
        blows = (blow for blow in self._blows if blow.job is job and blow.kind is kind)
        return [timeline.pauses(blow.start, blow.end) for blow in blows]

    def _start(self, seconds_apart: float) -> dict[Contender, float]:
        self._started = True
        began: dict[Contender, float] = {}
        for job in self.jobs:
            _sleep_until(max(began.values(), default=0) + seconds_apart)
            job.start()
            job.settle(0)
            began[job] = job.timeline().began
        return began

    def _strike(self, job: Contender, fault: Fault) -> None:
        start = time.time()
        match fault.kind:
            case Kind.CRASH:
                job.crash(fault.rank)
            case Kind.EVICTION:
                job.evict(fault.rank)
            case Kind.SCALE_DOWN:
                job.scale(MIN_WORKERS)
            case Kind.SCALE_UP:
                job.scale(WORKERS)
        job.settle(start)
        self._blows.append(Blow(job, fault.kind, start, time.time()))
        seconds = " + ".join(f"{pause.seconds:.2f}" for pause in self.pauses(job, fault.kind)[-1])
        print(f"{job.name}: {fault.kind} paused it for {seconds} s", file=sys.stderr, flush=True)
