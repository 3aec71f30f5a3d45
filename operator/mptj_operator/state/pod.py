"""A worker's pod: the few facts of it that decisions rest on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from mptj_api import names
from mptj_api.protocol.down import Roster
from mptj_api.protocol.up import Report
from mptj_operator.state.job import Key

GROUP_LABEL = f"{names.GROUP}/group"
POOL_LABEL = f"{names.GROUP}/pool"


class Explanation(NamedTuple):
    """A reason and a message, as Kubernetes gives them."""

    reason: str
    message: str = ""


@dataclass(frozen=True, slots=True)
class Exit:
    """How the trainer's container ended."""

    code: int
    reason: str = ""
    report: Report | None = None
    last_words: str = ""
    """The end of its log, if it left no report."""


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    uid: str
    version: int
    job: Key
    job_uid: str
    serial: int
    created: datetime
    group: str = ""
    gang_scheduler: str | None = None
    retriable: bool = True
    """Its gang scheduler still expects a replacement for it."""
    roster: Roster | None = None
    node: str = ""
    placed_at: datetime | None = None
    gated: bool = False
    unschedulable: str | None = None
    """The scheduler's explanation."""
    address: str = ""
    phase: str = "Pending"
    waiting: Explanation | None = None
    running: bool = False
    importing: bool = False
    """Its agent runs, and would keep a round waiting while it loads torch."""
    ready: bool = False
    exit: Exit | None = None
    failure: Explanation | None = None
    """Why the kubelet gave up on the whole pod."""
    disruption: Explanation | None = None
    lingering: bool = False
    """Other containers still run, and no deadline is about to end them."""
    deleting: bool = False
    gone: bool = False
    """Deleted. This is the last that was seen of it."""
    pool: str = ""
    finalizers: tuple[str, ...] = ()
    grace_ends: datetime | None = None
    deactivation: Explanation | None = None
    """Why its gang scheduler has stopped its group, if not just to queue it again."""
    queued_alone: str | None = None
    """A gang scheduler holds it in this queue, or in none, though it is in no group."""
    node_selector: Mapping[str, str] = field(default_factory=dict)
    tolerated: frozenset[str] = frozenset()
    """The keys of the taints. An empty one stands for all."""
    unseen_by: str | None = None
    """The scheduler that has yet to say anything of it."""
    ungated_at: datetime | None = None
    """When this operator saw its gates lifted. The pod itself does not say."""
    roster_time: datetime | None = None
    """When its roster was last written."""
    nominated: bool = False
    """The scheduler has preempted other pods for it, and waits for them to go."""

    @property
    def finished(self) -> bool:
        """It holds no GPUs."""
        return self.gone or self.phase in ("Succeeded", "Failed")

    @property
    def dead(self) -> bool:
        """Its agent will never run again, whatever its sidecars do."""
        return self.finished or self.exit is not None

    @property
    def up(self) -> bool:
        return self.running and bool(self.address) and not (self.dead or self.deleting)
