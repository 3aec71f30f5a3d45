"""What a job needs besides device memory: its workers' own memory, and disk."""

import math

from mptj_api import uris
from mptj_api.sizing.hardware import GIB
from mptj_api.sizing.layout import Layout
from mptj_api.sizing.shape import Shape
from mptj_api.sizing.state import BYTES, FP32, StateBytes
from mptj_api.spec import JobSpec, compute_dtype

RANK_BYTES = 4 * GIB
"""An allowance for each rank's libraries, its compiler, and its buffers for storage."""
CPU_RANK_BYTES = GIB // 2
EXPORT_FILE_BYTES = 2 * GIB
"""An exported file is held whole while it is written. A larger block gets a file of its own."""

_PUBLISHED_BYTES = 2


def memory_bytes(spec: JobSpec, shape: Shape) -> int:
    """Return the memory of the fullest worker of a job on GPUs, without snapshots."""
    ranks, size = spec.gpus_per_worker, BYTES[compute_dtype(spec.precision.mode)]
    state = StateBytes.of(shape, spec.precision.mode, Layout.of(spec, spec.workers).shards).total
    offloaded = ranks * state if spec.sharding.cpu_offload else 0
    file = max(EXPORT_FILE_BYTES, size * shape.block, size * shape.embedding)
    exported = min(file, size * shape.parameters)
    if shape.lora:  # The adapter is one file.
        exported = max(exported, FP32 * shape.lora.parameters + size * shape.trained_outside_blocks)
    return ranks * RANK_BYTES + staged_bytes(spec, shape) + offloaded + exported


def staged_bytes(spec: JobSpec, shape: Shape) -> int:
    """Return the fullest worker's copy of its shards, for checkpoints without snapshots."""
    shards = Layout.of(spec, spec.workers).shards
    saved = StateBytes.of(shape, spec.precision.mode, shards).saved
    return min(spec.gpus_per_worker, shards) * saved


def snapshot_bytes(own_bytes: int, mirrored_peers: int) -> int:
    """Return the bytes of a worker's two snapshots, each with its mirrored peers' shards too."""
    return 2 * (1 + mirrored_peers) * own_bytes


def snapshot_memory_bytes(spec: JobSpec, shape: Shape) -> int:
    """What snapshots add to `memory_bytes`, if no node has more than half of the workers.

    Checkpoints are then written from them, so they take the staging's place.
    """
    sharing = math.ceil(Layout.of(spec, spec.workers).shards / spec.gpus_per_worker)
    own = StateBytes.of(shape, spec.precision.mode, sharing).saved
    return snapshot_bytes(own, mirrored_peers=int(sharing > 1)) - staged_bytes(spec, shape)


def scratch_bytes(spec: JobSpec, shape: Shape) -> int:
    """Return each worker's need of disk: a model from the Hub, taken to be in 16 bits."""
    from_hub = spec.model.uri is not None and uris.scheme(spec.model.uri) == "hf"
    return _PUBLISHED_BYTES * shape.parameters if from_hub else 0


def output_bytes(spec: JobSpec, shape: Shape) -> int:
    """Return the bytes of the checkpoints and the exported model. The token cache is extra."""
    state = StateBytes.of(shape, spec.precision.mode, shards=1)
    checkpoints = kept_checkpoints(spec) * state.saved
    adapter = state.masters if shape.lora else 0
    return checkpoints + adapter + BYTES[compute_dtype(spec.precision.mode)] * shape.parameters


def kept_checkpoints(spec: JobSpec) -> int:
    """Return the most checkpoints at once, counting one that is being written."""
    return spec.output.keep_checkpoints + 1 + bool(spec.output.keep_best)
