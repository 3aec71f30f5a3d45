"""What the recovery policy remembers of a job's faults."""

from datetime import datetime

from pydantic import Field

from mptj_api.omissions import Omissions
from mptj_api.protocol import Remedies
from mptj_api.wire import Record


class Ban(Record):
    """A node that the job stays off for now."""

    node: str
    """Its name."""
    reason: str
    """Why."""
    since: datetime | None = None
    """When the fault was seen."""
    until: datetime
    """When it may be tried again."""


class Ledger(Record):
    """What the policy remembers from round to round."""

    failures: int = 0
    """Faults that count toward `maxFailures`, since the last progress."""
    gpu_faults: int = 0
    """GPU faults since the last progress, less those of a node that was tried again."""
    gpu_fault_nodes: list[str] = Field(default_factory=list)
    """The node of each, with those that were tried again."""
    partitions: int = 0
    """Rounds since the last progress whose workers could not reach each other."""
    rounds_without_progress: int = 0
    """Rounds in a row that saved nothing new; the back-off grows with it."""
    best_checkpoint_step: int = 0
    """A checkpoint or snapshot beyond this step is progress."""
    patient_until_step: int = 0
    """Up to here a pause may last the whole stall timeout, since a round was ended for less."""
    remedies: Remedies = Field(default_factory=Remedies)
    omissions: Omissions = Field(default_factory=Omissions)
    pool: str | None = None
    """The pool that the remedies were found in."""
    out_of_memory_workers: int | None = None
    """The size of the last round that ran out of memory."""
    suspect_nodes: list[str] = Field(default_factory=list)
    """Nodes that were once the first to fail."""
    bad_peer_access_nodes: list[str] = Field(default_factory=list)
    """Nodes that had CUDA error 226 once. The second time is a GPU fault."""
    broken_link_nodes: list[str] = Field(default_factory=list)
    """Nodes that could not reach a peer."""
    avoided_nodes: list[str] = Field(default_factory=list)
    """Nodes to stay off if there are others: lost or cut off once, or twice the first to fail."""
    faulty_nodes: list[str] = Field(default_factory=list)
    """Nodes to stay off: a GPU there is missing, is broken or computes wrongly."""
    bans: list[Ban] = Field(default_factory=list)
    """For how long to stay off those, and off nodes that were cut off twice."""
    wrong_results: dict[str, datetime] = Field(default_factory=dict)
    """By node: when it computed a step wrongly. It is left the second time."""
    slow_nodes: list[str] = Field(default_factory=list)
    """Those of replaced stragglers. The job stays off them if there are others."""
    marked_until: dict[str, datetime] = Field(default_factory=dict)
    """By node: when it is dropped from the lists of suspect, avoided and slow nodes."""
    stuck_starts: int = 0
    """Times since the last round that pods were moved off nodes where they did not start."""
    stragglers_replaced: int = 0
    """Since all workers last kept pace, an hour or more after the last replacement."""
    successors_withdrawn: int = 0
    """Successors in a row that came to nothing. Each doubles the wait for the next."""
    no_successor_until: datetime | None = None
    """No pod is started in a straggler's place until then, since the last came to nothing."""

    @property
    def banned_nodes(self) -> list[str]:
        return list(dict.fromkeys([*self.faulty_nodes, *(ban.node for ban in self.bans)]))
