"""What the operator tells an agent: an assignment for its pod, and a roster for each round."""

from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from mptj_api.protocol import PROTOCOL_VERSION
from mptj_api.protocol.figures import Saved
from mptj_api.sizing.hardware import Gpu
from mptj_api.spec import AnyJobSpec, JobSpec, Mode, RecoverySpec
from mptj_api.spec.job import DEFAULT_KEEP_CHECKPOINTS, spec_class
from mptj_api.wire import Record

MAX_MIRRORED_PEERS = 2
_FIRST_PORT = 29500
_PORTS = 100


class Settings(RecoverySpec):
    """The fields that a user can change under a worker: `spec.recovery`, and three of `output`.

    Unknown fields are ignored, since a job keeps its image while the operator is upgraded.
    """

    model_config = ConfigDict(extra="ignore")

    checkpoint_every_steps: int | None = None
    checkpoint_every_seconds: int | None = None
    keep_checkpoints: int = DEFAULT_KEEP_CHECKPOINTS

    @classmethod
    def of(cls, spec: AnyJobSpec) -> Self:
        return cls.model_validate(dict(spec.output) | dict(spec.recovery))

    def applied_to(self, spec: AnyJobSpec) -> AnyJobSpec:
        output, recovery = (
            {name: value for name, value in self if name in type(part).model_fields}
            for part in (spec.output, spec.recovery)
        )
        return spec.but(output=spec.output.but(**output), recovery=spec.recovery.but(**recovery))


class Assignment(Record):
    """What a worker is told once, when its pod is created."""

    version: int = PROTOCOL_VERSION
    name: str
    namespace: str
    uid: str
    """The job's UID, which tells it from an earlier job that used the same output folder."""
    device: Literal["cpu", "cuda"]
    gpu: Gpu | None = None
    """The pool's catalogue entry, which may be the platform's own."""
    spec: dict[str, Any]
    """The parts of the spec that define the run. A worker refuses a field that it does not know."""
    settings: Settings
    """The settings to begin with. A roster's take their place."""
    fails_if_terminated: bool = False
    """Exit with 143 after a SIGTERM, unless the run is finished. Kueue needs a failed pod."""
    checks_early: bool = False
    """Begin the preflight while waiting for a roster, and exit with the ending if it fails."""

    @classmethod
    def of(
        cls,
        spec: AnyJobSpec,
        *,
        name: str,
        namespace: str,
        uid: str,
        device: Literal["cpu", "cuda"],
    ) -> Self:
        """Make the assignment for a job. Defaults are left out: its image may lack a new field."""
        fields = spec.model_dump(mode="json", include={*spec.immutable}, exclude_defaults=True)
        if spec.worker_multiple > 1:  # The spec's rules need a size. Rosters have the real one.
            fields["workers"] = spec.worker_multiple
        return cls(
            name=name,
            namespace=namespace,
            uid=uid,
            device=device,
            spec=fields,
            settings=Settings.of(spec),
        )

    def any_spec(self) -> AnyJobSpec:
        """Return the job's spec, with the settings applied."""
        return self.settings.applied_to(spec_class(self.spec).model_validate(self.spec))

    def job_spec(self) -> JobSpec:
        """Return the spec of a job that runs mptj's own trainer."""
        spec = self.any_spec()
        assert isinstance(spec, JobSpec), "the job runs a script"
        return spec


class Optimisation(StrEnum):
    """A feature that a round can do without, at a cost in speed or memory alone.

    Records hold these as plain text, so that an unknown name harms no reader.
    """

    COMPILE = "compile"
    CUDNN_ATTENTION = "cudnnAttention"
    FLEX_ATTENTION = "flexAttention"
    FP8_ALL_GATHER = "fp8AllGather"
    FP8_EXPERTS = "fp8Experts"
    CONTEXT_PARALLEL = "contextParallel"
    EXPERT_PARALLEL = "expertParallel"
    EXPANDABLE_SEGMENTS = "expandableSegments"
    WARM_FORK = "warmFork"


class Remedies(Record):
    """Settings that the operator changed after faults. The global batch never changes."""

    micro_batch_size: int | None = None
    """A cap on the micro-batch, after running out of memory."""
    full_checkpointing: bool = False
    """Recompute whole blocks, after running out of memory with one row."""
    planned_bytes: int | None = None
    """A cap on the planned memory of a device, after running out with whole blocks recomputed."""
    precision: Mode | None = None
    """The fallback mode, after diverging."""
    unstaged_saves: bool = False
    """Keep no snapshots or checkpoint copies in host memory, after running out of it."""
    without: list[str] = Field(default_factory=list)
    """Optimisations that failed, and are turned off."""


class Roster(Record):
    """A worker's place in a round. Within a round, the last four flags never go back to false."""

    version: int = PROTOCOL_VERSION
    round: int
    size: int
    """Workers in the round."""
    rank: int
    """This worker's index; 0 is the lead."""
    lead_address: str
    lead_port: int
    peers: list[str] = Field(default_factory=list)
    """Every worker's address, by rank."""
    settings: Settings | None = None
    """The job's settings now. None keeps the assignment's."""
    generation: int = 0
    """The generation of the job's spec that the settings are from."""
    remedies: Remedies = Field(default_factory=Remedies)
    last_checkpoint: Saved | None = None
    """The last checkpoint when the round began. Step 0 if the job has trained and saved nothing."""
    last_snapshot: Saved | None = None
    """The last snapshot when the round began."""
    snapshot_port: int | None = None
    """The port at which workers serve snapshots to each other. `mptj run` opens none."""
    mirrored_peers: list[int] = Field(default_factory=list, alias="wards")
    """The ranks of the workers whose snapshots this worker keeps a copy of."""
    holders: list[str] = Field(default_factory=list)
    """The addresses of workers that have left the job, and may still serve a snapshot."""
    patient_until_step: int | None = None
    """After this step, the stall timeout adapts to the measured pauses. None: it never adapts."""
    replaces_stragglers: bool = False
    """The operator would replace a slow worker, so the preflight may end the round for one."""
    kept_seconds: float | None = None
    """For a script: the time on kept steps when the round began, which its checkpoints lack."""
    stop: bool = False
    """Agree on a step, checkpoint it, and end the round."""
    hand_over: bool = False
    """With `stop`: another round follows, so a snapshot will do in place of the checkpoint."""
    abort: bool = False
    """End the round now. With `stop`, `abort` or `exit`, a round that has not begun never does."""
    exit: bool = False
    """Abort, then exit, whatever the round's number: the GPUs are freed and the log stays."""

    @property
    def own_address(self) -> str:
        return self.peers[self.rank] if len(self.peers) == self.size else self.lead_address

    def is_older_than(self, other: Self | None) -> bool:
        """Whether this roster was made before the other. Rosters may overtake each other."""

        def place(roster: Roster) -> tuple[int, ...]:
            return roster.exit, roster.round, roster.abort, roster.stop, roster.generation

        return other is not None and place(self) < place(other)


def lead_port(round_number: int) -> int:
    """Return a round's rendezvous port. Each round has its own, so a late old rank can't join."""
    return _FIRST_PORT + round_number % _PORTS
