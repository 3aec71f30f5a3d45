"""The checkpoint format: a safetensors file for each shard, then a manifest that commits them.

Shard `i` of `n` holds the rows `shard_rows(rows, i, n)` of every tensor, so any number of ranks can
read their own rows from it. Checksums chain from the manifest, to each file's header, to each
tensor: all that is read is verified, and nothing is read twice. Nothing is pickled.
"""

import json
import math
import re
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from mptj_api.protocol import Progress, Saved
from mptj_api.spec import Mode
from mptj_api.wire import Record
from mptj_trainer.model.numerics import Numerics
from mptj_trainer.output.stored import Stored, check_version
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.merged_reads import TensorRange, read_pieces
from mptj_trainer.stores.tensor_files import (
    READERS,
    Slice,
    TensorFile,
    UnreadableFileError,
    checksum,
    shard_rows,
    write_tensors,
)

MANIFEST_FILE = "manifest.json"
_NAME = re.compile(r"step-(?P<step>\d+)-fence-(?P<fence>\d+)")


class DamagedCheckpointError(Exception):
    """A committed checkpoint is no longer what was written."""


class RunState(Record):
    """All that a run needs to go on, besides its tensors. The place in the data is the step."""

    step: int
    numerics: Numerics
    diverged_in: Mode | None = None
    """The spec's mode, once the run has had to leave it."""
    job: str
    world_size: int
    tokens: int = 0
    kept_seconds: float = 0
    progress: Progress | None = None
    """The last logged step. If it is `step`, its line may not have reached the history yet."""


class CheckpointManifest(Stored):
    state: RunState
    time: float
    header_checksums: list[int]
    """One for each shard."""

    @property
    def saved(self) -> Saved:
        return Saved(step=self.state.step, time=self.time)


def checkpoint_name(step: int, fence: int) -> str:
    """Two rounds never write to one folder, not even for the same step."""
    return f"step-{step:08d}-fence-{fence}"


def newest_first(checkpoints: Folder) -> list[str]:
    """The folders of checkpoints, committed or not."""
    matches = filter(None, map(_NAME.fullmatch, checkpoints.names()))
    order = sorted(matches, key=lambda match: (int(match["fence"]), int(match["step"])))
    return [match[0] for match in reversed(order)]


def highest_fence(checkpoints: Folder) -> int:
    """A round must have a higher one, or its checkpoints would sort as the oldest and be pruned."""
    matches = filter(None, map(_NAME.fullmatch, checkpoints.names()))
    return max((int(match["fence"]) for match in matches), default=0)


def _shard_file(index: int) -> str:
    return f"shard-{index:05d}.safetensors"


def _checksum_of(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def write_shard(
    folder: Folder, index: int, tensors: Mapping[str, torch.Tensor], tick: Callable[[], None]
) -> int:
    """Write one shard's rows, and return the checksum for the manifest."""
    checksums = {}
    for name, tensor in tensors.items():
        checksums[name] = str(checksum(tensor))
        tick()
    size = sum(tensor.nbytes for tensor in tensors.values())
    with folder.create(_shard_file(index), size) as file:
        return write_tensors(file, tensors, checksums, tick)


def commit(folder: Folder, manifest: CheckpointManifest) -> None:
    fields = manifest.to_dict()
    text = json.dumps(fields | {"checksum": _checksum_of(fields)}, indent=1)
    folder.write(MANIFEST_FILE, text.encode())


def read_manifest(folder: Folder) -> CheckpointManifest | None:
    """None for a checkpoint that was never committed."""
    try:
        fields = dict(json.loads(folder.read(MANIFEST_FILE)))
        if fields.pop("checksum", None) != _checksum_of(fields):
            raise DamagedCheckpointError(f"{MANIFEST_FILE} fails its checksum")
        check_version(CheckpointManifest, fields, folder.uri)
        return CheckpointManifest.model_validate(fields)
    except FileNotFoundError:
        return None
    except (TypeError, ValueError) as error:
        raise DamagedCheckpointError(f"{MANIFEST_FILE} can't be parsed") from error


def _holders(target: Slice, shards: int) -> range:
    """The shards that hold any of a slice's rows."""
    if not target.rows:
        return range(0)
    each = math.ceil(target.shape[0] / shards)
    return range(target.rows[0] // each, target.rows[-1] // each + 1)


def pieces_for(
    slices: Mapping[str, Slice], folder: Folder, manifest: CheckpointManifest
) -> list[TensorRange]:
    """What a rank must read: the shards' tensors with its rows, whole, to match their checksums."""
    shards = len(manifest.header_checksums)

    def open_shard(index: int) -> TensorFile:
        file = TensorFile(folder, _shard_file(index))
        if file.header_checksum != manifest.header_checksums[index]:
            raise DamagedCheckpointError(f"the header of {file.name} fails its checksum")
        return file

    needed = sorted({index for target in slices.values() for index in _holders(target, shards)})
    with ThreadPoolExecutor(READERS) as pool:
        files = dict(zip(needed, pool.map(open_shard, needed), strict=True))
    pieces = []
    for name, target in slices.items():
        for index in _holders(target, shards):
            held = shard_rows(target.shape[0], index, shards)
            if files[index].shape(name) != (len(held), *target.shape[1:]):
                raise DamagedCheckpointError(f"{name} is missing, or not of this model's shape")
            values = target.values_in(held)
            pieces.append(TensorRange(files[index], name, range(len(values)), target, values.start))
    return pieces


def read_into(
    slices: Mapping[str, Slice],
    folder: Folder,
    manifest: CheckpointManifest,
    tick: Callable[[], None],
) -> None:
    """Fill this rank's slices from whichever shards hold their rows. On an error they are junk."""
    so_far = 0

    def verify(piece: TensorRange, values: torch.Tensor) -> None:
        nonlocal so_far
        so_far = checksum(values, so_far if piece.values.start else 0)
        is_whole = piece.values.stop == math.prod(piece.file.shape(piece.key) or ())
        if is_whole and str(so_far) != piece.file.metadata[piece.key]:
            raise DamagedCheckpointError(f"{piece.key} in {piece.file.name} fails its checksum")
        tick()

    try:
        read_pieces(pieces_for(slices, folder, manifest), verify)
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"a shard is missing: {error}") from error
    except UnreadableFileError as error:
        raise DamagedCheckpointError(str(error)) from error
