"""What a job needs besides device memory: its workers' own memory, and disk."""

import math

from mptj_api import uris
from mptj_api.sizing.footprint import FP32
from mptj_api.sizing.hardware import GIB
from mptj_api.sizing.memory import BYTES, shard_count
from mptj_api.sizing.shape import Shape
from mptj_api.spec import JobSpec, compute_dtype

RANK_BYTES = 4 * GIB
"""An allowance for each rank's libraries, its compiler, and its buffers for storage."""
CPU_RANK_BYTES = GIB // 2
EXPORT_FILE_BYTES = 2 * GIB
"""An exported file is held whole while it is written. A larger block gets a file of its own."""

_CHECKPOINT_BYTES = 3 * FP32
"""For each parameter: its weight, and AdamW's two moments."""
_PUBLISHED_BYTES = 2


def memory_bytes(spec: JobSpec, shape: Shape) -> int:
    """On the fullest worker of a job on GPUs, without snapshots."""
    ranks = spec.gpus_per_worker
    shards = shard_count(spec.sharding.strategy, spec.workers * ranks, ranks)
    size = BYTES[compute_dtype(spec.precision.mode)]
    state = (_CHECKPOINT_BYTES + FP32) * math.ceil(shape.trained / shards)
    state += size * math.ceil(shape.frozen / shards)
    offloaded = ranks * state if spec.sharding.cpu_offload else 0
    file = max(EXPORT_FILE_BYTES, size * shape.block, size * shape.embedding)
    exported = min(file, size * shape.parameters)
    if shape.lora:  # The adapter is one file.
        exported = max(exported, FP32 * shape.lora.parameters + size * shape.trained_outside_blocks)
    return ranks * RANK_BYTES + staged_bytes(spec, shape) + offloaded + exported


def staged_bytes(spec: JobSpec, shape: Shape) -> int:
    """The fullest worker's copy of its shards, for checkpoints, where there are no snapshots."""
    ranks = spec.gpus_per_worker
    shards = shard_count(spec.sharding.strategy, spec.workers * ranks, ranks)
    return min(ranks, shards) * _CHECKPOINT_BYTES * math.ceil(shape.trained / shards)


def snapshot_bytes(own_bytes: int, wards: int) -> int:
    """A worker keeps two snapshots, each with its own shards and those of its wards."""
    return 2 * (1 + wards) * own_bytes


def snapshot_memory_bytes(spec: JobSpec, shape: Shape) -> int:
    """What snapshots add to `memory_bytes`, if no node has more than half of the workers.

    Checkpoints are then written from them, so they take the staging's place.
    """
    ranks = spec.gpus_per_worker
    sharing = math.ceil(shard_count(spec.sharding.strategy, spec.workers * ranks, ranks) / ranks)
    own = _CHECKPOINT_BYTES * math.ceil(shape.trained / sharing)
    return snapshot_bytes(own, wards=int(sharing > 1)) - staged_bytes(spec, shape)


def scratch_bytes(spec: JobSpec, shape: Shape) -> int:
    """On each worker's own disk: a model from the Hub, taken to be published in 16 bits."""
    from_hub = spec.model.uri is not None and uris.scheme(spec.model.uri) == "hf"
    return _PUBLISHED_BYTES * shape.parameters if from_hub else 0


def output_bytes(spec: JobSpec, shape: Shape) -> int:
    """The kept checkpoints, the one being written, and the model. The token cache is extra."""
    checkpoints = kept_checkpoints(spec) * _CHECKPOINT_BYTES * shape.trained
    adapter = FP32 * shape.trained if shape.lora else 0
    return checkpoints + adapter + BYTES[compute_dtype(spec.precision.mode)] * shape.parameters


def kept_checkpoints(spec: JobSpec) -> int:
    """At most, counting the one being written."""
    return spec.output.keep_checkpoints + 1 + bool(spec.output.keep_best)
