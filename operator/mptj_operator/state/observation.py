"""What the planner sees: a job, its pods, their reports, and the cluster around them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, Self

from mptj_api.protocol import Report
from mptj_operator.config import Config, Json
from mptj_operator.state.job import Job
from mptj_operator.state.pod import Pod


@dataclass(frozen=True, slots=True)
class Node:
    pools: frozenset[str]
    ready: bool = True
    cordoned: bool = False

    @classmethod
    def parse(cls, body: Json, config: Config) -> Self:
        labels = body["metadata"].get("labels", {})
        conditions = body.get("status", {}).get("conditions", ())
        return cls(
            pools=frozenset(pool.name for pool in config.pools if pool.selects(labels)),
            ready=any(c["type"] == "Ready" and c["status"] == "True" for c in conditions),
            cordoned=body.get("spec", {}).get("unschedulable", False),
        )


@dataclass(frozen=True, slots=True)
class Contact:
    """What polling one worker has yielded."""

    report: Report | None = None
    answered: datetime | None = None
    failing_since: datetime | None = None
    error: str = ""


@dataclass(frozen=True, slots=True)
class Refusal:
    """The API server's answer to the last pod, or pod group, that it would not create."""

    code: int
    message: str
    time: datetime
    group: str


class Rival(NamedTuple):
    """A job that is looking for room in a pool."""

    created: datetime
    uid: str
    pool: str


@dataclass(frozen=True, slots=True)
class Observation:
    """Any of it may be out of date, but a member of the round that `pods` lacks is truly gone."""

    now: datetime
    config: Config
    job: Job
    pods: Mapping[str, Pod] = field(default_factory=dict)
    """By name."""
    contacts: Mapping[str, Contact] = field(default_factory=dict)
    """By the pod's UID. A worker has none until it has been polled."""
    nodes: Mapping[str, Node] = field(default_factory=dict)
    rivals: Collection[Rival] = ()
    refusal: Refusal | None = None
