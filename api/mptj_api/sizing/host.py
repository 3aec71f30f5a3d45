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
EXPORT_FILE_BYTES = 2 * GIB
"""An exported file is held whole while it is written. A larger block gets a file of its own."""

_CHECKPOINT_BYTES = 3 * FP32
"""For each parameter: its weight, and AdamW's two moments."""
_PUBLISHED_BYTES = 2


def memory_bytes(spec: JobSpec, shape: Shape) -> int:
    """On the fullest worker of a job on GPUs."""
    ranks = spec.gpus_per_worker
    shards = shard_count(spec.sharding.strategy, spec.workers * ranks, ranks)
    shard = math.ceil(shape.parameters / shards)
    staged = min(ranks, shards) * _CHECKPOINT_BYTES * shard
    offloaded = ranks * (_CHECKPOINT_BYTES + FP32) * shard if spec.sharding.cpu_offload else 0
    size = BYTES[compute_dtype(spec.precision.mode)]
    file = max(EXPORT_FILE_BYTES, size * shape.block, size * shape.embedding)
    return ranks * RANK_BYTES + staged + offloaded + min(file, size * shape.parameters)


def scratch_bytes(spec: JobSpec, shape: Shape) -> int:
    """On each worker's own disk: a model from the Hub, taken to be published in 16 bits."""
    from_hub = spec.model.uri is not None and uris.scheme(spec.model.uri) == "hf"
    return _PUBLISHED_BYTES * shape.parameters if from_hub else 0


def output_bytes(spec: JobSpec, shape: Shape) -> int:
    """The kept checkpoints, the one being written, and the model. The token cache is extra."""
    checkpoints = (spec.output.keep_checkpoints + 1) * _CHECKPOINT_BYTES
    return (checkpoints + BYTES[compute_dtype(spec.precision.mode)]) * shape.parameters
