"""What the recovery policy remembers of a job's faults."""

from datetime import datetime

from pydantic import Field

from mptj_api.protocol.down import Remedies
from mptj_api.recovery.omissions import Omissions
from mptj_api.wire import Record


class Ban(Record):
    """A node that the job stays off for now."""

    node: str
    """The node's name."""
    reason: str
    """Why the node is banned."""
    since: datetime | None = None
    """When the fault was seen."""
    until: datetime
    """When the node may be tried again."""
    had_gpus: bool = False
    """Whether the job's pods had GPUs. If not, other jobs are not told of the fault."""


class Ledger(Record):
    """What the operator remembers about the job's faults."""

    failures: int = 0
    """Faults that count toward `maxFailures`, since the last progress."""
    gpu_faults: int = 0
    """GPU faults since the last progress, counting each node once."""
    gpu_fault_nodes: list[str] = Field(default_factory=list)
    """The node of each GPU fault since the last progress, with repeats."""
    partitions: int = 0
    """Rounds since the last progress whose workers could not reach each other."""
    rounds_without_progress: int = 0
    """Rounds in a row that saved nothing new; the back-off grows with this count."""
    best_checkpoint_step: int = 0
    """A checkpoint or snapshot beyond this step is progress."""
    patient_until_step: int = 0
    """Up to this step a pause may last the whole stall timeout, after a round was ended sooner."""
    remedies: Remedies = Field(default_factory=Remedies)
    omissions: Omissions = Field(default_factory=Omissions)
    pool: str | None = None
    """The pool that the remedies were found in."""
    out_of_memory_workers: int | None = None
    """The size of the last round that ran out of memory."""
    failed_first_nodes: list[str] = Field(default_factory=list, alias="suspectNodes")
    """Nodes that were once the first to fail."""
    bad_peer_access_nodes: list[str] = Field(default_factory=list)
    """Nodes that had CUDA error 226 once. The second time is a GPU fault."""
    broken_link_nodes: list[str] = Field(default_factory=list)
    """Nodes that could not reach a peer."""
    avoided_nodes: list[str] = Field(default_factory=list)
    """Nodes to avoid if possible: they were lost or cut off once, or twice the first to fail."""
    faulty_nodes: list[str] = Field(default_factory=list)
    """Nodes that the job will not use, because a GPU is missing, broken or computes wrongly."""
    bans: list[Ban] = Field(default_factory=list)
    """Bans on faulty nodes and on nodes that were cut off twice. Each has `node`, `reason`,
    `since`, `until` and `hadGpus`. Other jobs heed only bans with `hadGpus`."""
    wrong_results: dict[str, datetime] = Field(default_factory=dict)
    """When each node computed a step wrongly. The job leaves a node after the second time."""
    slow_nodes: list[str] = Field(default_factory=list)
    """Nodes of replaced stragglers, to avoid if possible."""
    marked_until: dict[str, datetime] = Field(default_factory=dict)
    """When each node is dropped from the lists of suspect, avoided and slow nodes."""
    stuck_starts: int = 0
    """Times since the last round that pods were moved off nodes where they did not start."""
    stragglers_replaced: int = 0
    """Stragglers replaced in a row. It is reset if all workers keep pace an hour after the last."""
    successors_withdrawn: int = 0
    """Successors in a row that were withdrawn. Each doubles the wait for the next."""
    no_successor_until: datetime | None = None
    """No pod is started in a straggler's place until then, after a successor was withdrawn."""

    @property
    def banned_nodes(self) -> list[str]:
        return list(dict.fromkeys([*self.faulty_nodes, *(ban.node for ban in self.bans)]))
