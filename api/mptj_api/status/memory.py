"""The records in which the operator remembers a job between passes. They are stored in status."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from mptj_api.protocol.figures import Saved, Setup
from mptj_api.recovery.causes import Outcome
from mptj_api.status.conditions import AnyReason
from mptj_api.wire import OPAQUE, Record


class Member(Record):
    """The pod of a worker in the current round."""

    name: str
    uid: str
    node: str
    address: str | None = None
    boot_id: str | None = None
    """The node's boot ID, which changes when the node reboots."""
    rack: int | None = None
    """The number of the worker's rack, in the order of ranks. Absent for the lead's rack."""


class Straggler(Record):
    """A worker that was much slower than its peers at each of the latest comparisons."""

    worker: str
    """The pod's name."""
    node: str
    since: datetime
    """When the first of those comparisons was made."""
    looks: int = 1
    """How many comparisons in a row found the worker slow."""
    step: int
    """The latest logged step at the last comparison."""
    slowdown: float | None = None
    """The worker's compute time over its peers'. Absent until the slowness has lasted."""
    successor: int | None = None
    """The serial of the pod that is to take the worker's place."""
    successor_since: datetime | None = None
    """When the successor was asked for."""
    response: AnyReason | None = None
    """What the operator last said that it does about the worker, or why the worker stays."""


class CurrentRound(Record):
    """The round in progress."""

    members: list[Member]
    """The round's workers, by rank."""
    lead_address: str
    """The address at which the ranks meet."""
    start_time: datetime
    """When the round began."""
    target_workers: int = Field(alias="askedWorkers")
    """`spec.workers` when the round began, less a scale-up that was withheld."""
    snapshots: bool = True
    """`spec.recovery.snapshots` when the round began."""
    preflight: bool = True
    """`spec.recovery.preflight` when the round began."""
    replaces_stragglers: bool = False
    """The operator would replace a worker that the preflight finds slow."""
    known_checkpoint: Annotated[Saved, OPAQUE] | None = None
    """The last checkpoint when the round began, which it must find in the output folder."""
    known_snapshot: Annotated[Saved, OPAQUE] | None = None
    """The last snapshot when the round began."""
    holders: list[str] = Field(default_factory=list)
    """The addresses of earlier workers that may still hold parts of that snapshot."""
    setup: Annotated[Setup, OPAQUE] | None = None
    """How the trainer runs the round: `precision`, `microBatchSize`, `activationCheckpointing`,
    `recomputedBlocks`, `tiledMlps`, `offloadedBlocks`, `optimisations`, and the measured
    `allReduceBytesPerSecond`."""
    startup_seconds: float | None = None
    """The time from the roster to the end of the first step."""
    step: int | None = None
    """The last finished step, logged or not."""
    kept_seconds: float | None = None
    """The time spent on steps that were kept, when the round began."""
    step_seconds: float | None = None
    """The time of a step, as last reported."""
    checkpoint_step: int | None = None
    """The latest checkpoint that this round has reported."""
    warnings: list[str] = Field(default_factory=list)
    """The trainer's warnings that have been posted as Events."""
    outages: int = 0
    """How often the round has had to wait for storage."""
    storage_outage: str | None = None
    """The first error of the storage outage that the round is waiting out."""
    suspect_steps_told: int = 0
    """How many suspect steps have been posted as Events."""
    last_suspect_step: int | None = None
    """The latest suspect step that was posted, or held against a node."""
    wrong_workers: list[Outcome] = Field(default_factory=list)
    """The workers whose node has computed a second step wrongly."""
    wrong_nodes_kept: list[str] = Field(default_factory=list)
    """The nodes that the job stays on despite wrong results, as posted in Events."""
    layer_moves_told: int = 0
    """How many moves of layers from FP8 to BF16 have been posted as Events."""
    straggler: Straggler | None = None
    cause: Outcome | None = None
    """The best explanation so far of why the round is ending."""
    ending_since: datetime | None = None
    """When a cause was first seen."""
    stop: bool = False
    """The workers are asked to checkpoint and end the round."""
    hand_over: bool = False
    """A snapshot will do in place of that checkpoint."""
    abort_time: datetime | None = None
    """When the workers were told to end the round at once."""


class Placement(Record):
    """The pods that the job wants, all in one pool."""

    pool: str
    group: str
    """The value of the pods' `mptj.dev/group` label, and the gang scheduler's name for them."""
    gang_scheduler: str | None = None
    """The gang scheduler that the pods were made for."""
    pod_digest: str = Field(alias="shape")
    """A digest of the settings that the pods were made from."""
    serials: list[int] = Field(default_factory=list)
    """The numbers that end the pods' names. A number that leaves this list never returns."""
    short_since: datetime | None = None
    """Since when too few pods have had a node."""
    foreign_labels: dict[str, list[str]] = Field(default_factory=dict)
    """Labels of other pools' nodes. The pods rule them out, so that Kueue picks a right flavor."""
    ruled_out_nodes: list[str] = Field(default_factory=list)
    """The nodes that the group's first pods ruled out. Kueue keeps to that for the whole group."""
    deactivated: str | None = None
    """The gang scheduler's message, while it has stopped the group."""
    asking: str | None = None
    """The group by which the job asks the gang scheduler for the further workers of a scale-up."""
    spec_digest: str | None = None
    """A digest of the job's own pod settings and pools, to tell an edit from a chart's change."""
    most_mebibytes: int | None = None
    """The most memory that a new worker requests, after a larger request found no room."""


class Group(Record):
    """A gang scheduler's object for some pods, such as a Workload."""

    gang_scheduler: str
    """The gang scheduler that the object belongs to."""
    name: str
    """The object's name, in the job's namespace."""


class Size(Record):
    """The job's size when a round last had room for it."""

    workers: int
    """`spec.workers` at that time."""
    least: int
    """The fewest workers that the job could start on at that time."""
    group: str | None = None
    """The group that a gang scheduler had admitted at that time."""
    granted: int | None = None
    """A larger `spec.workers` that the gang scheduler has shown room for."""
    refused: int | None = None
    """A larger `spec.workers` that the gang scheduler did not admit."""


class Search(Record):
    """The search for room since the last round began."""

    tried: list[str] = Field(default_factory=list)
    """Pools that had no room on this pass."""
    passes: int = 0
    """Passes over all pools that found none."""
    wrong_labels: dict[str, dict[str, list[str]]] = Field(default_factory=dict)
    """By pool: the labels of the Kueue flavors that admitted the job, and have no node there."""


class Clocks(Record):
    """Origins of the deadline and of goodput. Both move forward by the time spent suspended."""

    active_since: datetime | None = None
    """The deadline counts from here."""
    training_since: datetime | None = None
    """Goodput counts from here."""
    suspended_since: datetime | None = None
    """Set while the job is suspended."""
    kept_seconds: float = 0
    """Time spent on steps that were kept."""
