"""The whole manifest, and the parts of the spec that are about running it on a cluster."""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

from mptj_api import uris
from mptj_api.spec.base import DNS_LABEL, Count, Name, Natural, Part, Rule, at_most_one, exactly_one
from mptj_api.spec.data import DataSpec, FolderUri
from mptj_api.spec.model import ModelSpec
from mptj_api.spec.script import ScriptSpec, refused_beside_script
from mptj_api.spec.training import PrecisionSpec, ShardingSpec, TrainingSpec
from mptj_api.wire import Record

DEFAULT_CHECKPOINT_SECONDS = 600
DEFAULT_KEEP_CHECKPOINTS = 3
MAX_NAME_LENGTH = 63
"""The job's name is a label value on its pods."""
SCRIPT_MAY_SET = {
    "precision": ("mode", "fallback"),
    "sharding": (),
    "output": ("uri",),
    "recovery": (
        "max_failures",
        "grace_period_seconds",
        "stall_timeout_seconds",
        "startup_timeout_seconds",
    ),
}
"""The only fields of these parts that a job with a script may change from their defaults."""

Tracker = Literal["tensorboard", "wandb", "mlflow"]
Quantity = Annotated[int | str, WithJsonSchema({"x-kubernetes-int-or-string": True})]


class OutputSpec(Part):
    """Where the run keeps its history, checkpoints and model."""

    uri: FolderUri
    """The output folder, which all workers must share. The same run resumes there, and a different
    run is refused."""
    checkpoint_every_steps: Count | None = None
    """Steps between checkpoints. A change applies at once."""
    checkpoint_every_seconds: Count | None = None
    """Seconds between checkpoints, in place of `checkpointEverySteps`. A change applies at once.
    Default: 600."""
    keep_checkpoints: Count = DEFAULT_KEEP_CHECKPOINTS
    """How many checkpoints to keep. The last healthy checkpoint is always kept. A change applies at
    the next save."""
    keep_best: bool | None = None
    """Also keep a checkpoint of the step with the lowest evaluation loss. Default: the value in the
    run's previous job, or false."""
    report_to: list[Tracker] | None = Field(default=None, max_length=3)
    """Trackers that receive the run's history. Configure each with its usual variables in `env`."""

    rules = (at_most_one("checkpoint_every_steps", "checkpoint_every_seconds"),)


class RecoverySpec(Part):
    """How the job handles faults. A change applies at once, unless the field says otherwise."""

    max_failures: Natural = 3
    """How many rounds are retried after a crash, a stall, an unknown ending, or a pod's lack of
    disk or host memory. Saving a later step than ever before resets the count."""
    stall_timeout_seconds: Count = 300
    """The time limit for one training or evaluation pass. Very long rows get more time. If
    passes are short, a hang is detected sooner."""
    startup_timeout_seconds: Count = 1800
    """The time limit for a scheduled pod to start. Also how long downloading, tokenizing,
    compiling, loading, saving or exporting may make no progress."""
    grace_period_seconds: Count = 300
    """The time that a stopping worker has to finish its step and save. A change replaces the pods
    when the round ends."""
    storage_timeout_seconds: Count = 3600
    """How long to wait for a volume, a bucket or the Hub before failing the job."""
    snapshots: bool = True
    """Keep snapshots in the workers' memory, so that a fault loses few steps. A change applies from
    the next round."""
    preflight: bool = True
    """Check each new worker's arithmetic, speed and links before its first step. A change applies
    from the next round."""
    stragglers: Literal["replace", "report"] = "replace"
    """What to do about a worker that stays much slower than its peers."""

    @property
    def preflight_timeout_seconds(self) -> int:
        """The time limit of a preflight check, with a floor for loading cuBLAS and NCCL."""
        return max(self.stall_timeout_seconds, 60)


class SchedulingSpec(Part):
    """The job's queue and priority."""

    queue: str | None = Field(default=None, min_length=1, max_length=63)
    """The Kueue or Volcano queue, depending on the chart's `gangScheduler`."""
    priority_class_name: Name | None = None
    """The PriorityClass of the workers."""
    extra_workers_priority_class_name: Name | None = None
    """A lower PriorityClass for the workers above `minWorkers`, so that other jobs can preempt
    them."""


class EnvVar(Part):
    """An environment variable, as in a container."""

    name: Name
    """The variable's name."""
    value: str | None = None
    """The variable's value."""
    value_from: dict[str, Any] | None = None
    """Where to read the value, such as a `secretKeyRef`, in place of `value`."""

    rules = (at_most_one("value", "value_from"),)


class Resources(Part):
    """Resources of the trainer container besides its GPUs."""

    requests: dict[str, Quantity] = Field(default_factory=dict)
    """What each worker reserves."""
    limits: dict[str, Quantity] = Field(default_factory=dict)
    """What each worker may use."""


def _divides_the_ranks(field: str) -> Rule:
    """Return the rule that a width suits every number of workers that the job may have."""
    name = f"sharding.{to_camel(field)}"

    def holds(spec: "AnyJobSpec") -> bool:
        workers = spec.workers if spec.least_workers == spec.workers else 1
        return workers * spec.gpus_per_worker % (getattr(spec.sharding, field) or 1) == 0

    return Rule(
        f"{name} must divide workers times gpusPerWorker or, with a lower minWorkers, "
        "gpusPerWorker. Choose such sizes or, in a new job, leave the width out",
        f"!has(self.{name}) || (has(self.minWorkers) && self.minWorkers < self.workers ? 1 : "
        f"self.workers) * self.gpusPerWorker % self.{name} == 0",
        holds,
    )


_EXPERTS_ARE_SHARDED = Rule(
    "sharding.expertParallel must divide the ranks that hold one copy of the weights: "
    "gpusPerWorker if sharding.strategy is hybrid, and 1 if it is none",
    "!has(self.sharding.expertParallel) || self.sharding.strategy in ['full', 'gradOp'] || "
    "(self.sharding.strategy == 'hybrid' ? self.gpusPerWorker : 1) % self.sharding.expertParallel "
    "== 0",
    lambda spec: (
        not {"hybrid": spec.gpus_per_worker, "none": 1}.get(spec.sharding.strategy, 0)
        % (spec.sharding.expert_parallel or 1)
    ),
)


class AnyJobSpec(Part):
    """What to train, and on which GPUs.

    Set `output`, and either `script` or all of `model`, `data` and `training`.
    """

    workers: int = Field(default=1, ge=1, le=1024)
    """The number of worker pods. `kubectl scale` changes this number without changing the run."""
    min_workers: int | None = Field(default=None, ge=1, le=1024)
    """The fewest workers to train on when there is no room for all. Default, and upper limit:
    `workers`."""
    gpus_per_worker: int = Field(default=1, ge=1, le=64)
    """GPUs in each worker, with one rank per GPU. On a CPU pool, the number of ranks."""
    pools: list[Name] = Field(default_factory=list, max_length=32)
    """Names or families of pools, in order of preference. Default: every GPU pool."""
    model: ModelSpec | None = None
    data: DataSpec | None = None
    training: TrainingSpec | None = None
    script: ScriptSpec | None = None
    precision: PrecisionSpec = Field(default_factory=PrecisionSpec)
    sharding: ShardingSpec = Field(default_factory=ShardingSpec)
    output: OutputSpec
    recovery: RecoverySpec = Field(default_factory=RecoverySpec)
    scheduling: SchedulingSpec = Field(default_factory=SchedulingSpec)
    suspend: bool = False
    """Save a checkpoint and release the GPUs. Set false to resume."""
    active_deadline_seconds: Count | None = None
    """Fail the job after this long, not counting time suspended."""
    ttl_seconds_after_finished: Natural | None = None
    """Delete the job, but not its output, this long after it finishes. Default: never."""
    image: str | None = Field(default=None, min_length=1, max_length=1024)
    """The trainer image. Default: the pool's image, or else the chart's."""
    service_account_name: Name | None = None
    """The workers' ServiceAccount, for cloud workload identity. Workers get no API token."""
    env: list[EnvVar] = Field(default_factory=list, max_length=256)
    """Environment variables, each with a `name` and either `value` or `valueFrom`. They override
    the pool's variables."""
    env_from: list[dict[str, Any]] = Field(default_factory=list, max_length=64)
    """Secrets and ConfigMaps to read environment variables from."""
    resources: Resources = Field(default_factory=Resources)
    pod_template: dict[str, Any] = Field(default_factory=dict)
    """`metadata` and `spec` to merge into each worker pod. Lists merge by name. The main container
    is called `trainer`."""

    immutable = (
        "gpus_per_worker",
        "model",
        "data",
        "training",
        "script",
        "precision",
        "sharding",
        "output",
    )
    rules = (
        *(exactly_one(part, "script") for part in ("model", "data", "training")),
        *map(_divides_the_ranks, ("context_parallel", "expert_parallel")),
        _EXPERTS_ARE_SHARDED,
        *refused_beside_script("precision", PrecisionSpec, obeyed=SCRIPT_MAY_SET["precision"]),
        *refused_beside_script("sharding", ShardingSpec, obeyed=SCRIPT_MAY_SET["sharding"]),
        *refused_beside_script("output", OutputSpec, obeyed=SCRIPT_MAY_SET["output"]),
        *refused_beside_script("recovery", RecoverySpec, obeyed=SCRIPT_MAY_SET["recovery"]),
    )

    @property
    def least_workers(self) -> int:
        return min(self.min_workers or self.workers, self.workers)

    @property
    def worker_multiple(self) -> int:
        """The number that must divide a round's workers, for the widths that `sharding` sets."""
        ranks = self.sharding.rank_multiple
        return ranks // math.gcd(ranks, self.gpus_per_worker)

    def claims(self) -> list[str]:
        """The PersistentVolumeClaims that the spec's URIs name."""
        named = [self.output.uri, self.script.path if self.script else None]
        if (data := self.data) and (model := self.model):
            named += [source.uri for source in (*data.train, *data.eval)]
            named += [data.cache_uri, model.uri, model.tokenizer]
            named.append(model.from_checkpoint.uri if model.from_checkpoint else None)
        found = (uris.split_claim(uri) for uri in named if uri)
        return sorted({split[0] for split in found if split})

    def narrowed(self) -> "AnyJobSpec":
        """Return this spec as a `JobSpec`, unless it runs a script."""
        return self if self.script else JobSpec.model_construct(self.model_fields_set, **dict(self))


class JobSpec(AnyJobSpec):
    """A job for mptj's own trainer."""

    model: ModelSpec
    data: DataSpec
    training: TrainingSpec


def spec_class(fields: object) -> type[AnyJobSpec]:
    """Return the class to validate these fields with. `JobSpec` names each missing part."""
    return AnyJobSpec if isinstance(fields, dict) and "script" in fields else JobSpec


class Metadata(Record):
    """The part of the object's metadata that mptj reads."""

    name: str = Field(max_length=MAX_NAME_LENGTH, pattern=rf"^{DNS_LABEL}(\.{DNS_LABEL})*$")
    namespace: str = "default"


class Manifest(Part):
    """A language model training run that finishes whatever the cluster does to it."""

    api_version: Literal["mptj.dev/v1alpha1"]
    kind: Literal["MixedPrecisionTrainingJob"]
    metadata: Metadata
    spec: Annotated[AnyJobSpec, AfterValidator(AnyJobSpec.narrowed)]
