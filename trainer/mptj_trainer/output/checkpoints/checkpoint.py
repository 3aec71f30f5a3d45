"""The checkpoint format: a safetensors file for each shard, then a manifest that commits them.

Shard `i` of `n` holds the rows `shard_rows(rows, i, n)` of every tensor, so any number of ranks can
read their own rows from it. Checksums chain from the manifest, to each file's header, to each
tensor: all that is read is verified, and nothing is read twice. Nothing is pickled.
"""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import torch
from pydantic import Field
from zlib_ng.zlib_ng import crc32

from mptj_api.protocol.figures import Progress, Saved, Verdicts, Widths
from mptj_api.spec import Mode
from mptj_api.wire import Record
from mptj_trainer.model.source.build import FIRST_RELEASE_BUILD, ModelBuild
from mptj_trainer.numerics.scaling import Numerics
from mptj_trainer.numerics.spikes import Recent
from mptj_trainer.output.stored import Stored, check_version
from mptj_trainer.stores import outages
from mptj_trainer.stores.folders import Folder, Readable
from mptj_trainer.stores.merged_reads import READ_BYTES, TensorRange, read_pieces
from mptj_trainer.stores.run_folder import CHECKPOINT_NAME, shard_file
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
_SHARDS_SECONDS = 120
"""Twice as long as NFS may remember an old listing."""


class ShardLostError(Exception):
    """Storage took a shard and lacks it, as after a restore. The next round saves anew."""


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
    layout: Widths | None = None
    """The layout that took `step`. Earlier releases record none, and had data parallelism alone."""
    tokens: int = 0
    kept_seconds: float = 0
    progress: Progress | None = None
    """The last logged step. If it is `step`, its line may not have reached the history yet."""
    build: ModelBuild = FIRST_RELEASE_BUILD
    base: str | None = None
    """With LoRA: the identity of the frozen weights."""
    earlier_updates: int | None = None
    """Of a branch that took its source's moments: the updates that went into those."""
    earlier_rows: list[int] | None = None
    """Of a branch: the rows that the runs before it drew from each training source."""
    recent: Recent = Recent()
    verdicts: Verdicts | None = None
    bf16_layers: list[str] = Field(default_factory=list)
    """Those that `precision.fp8.adaptive` has moved, oldest first."""
    checked_layout: str | None = None
    """The ranks, mode and kernels with which the run last passed its self-check."""

    @property
    def updates(self) -> int:
        return (self.earlier_updates or 0) + self.step - self.numerics.skipped_steps


class CheckpointManifest(Stored):
    state: RunState
    time: float
    header_checksums: list[int]
    """One for each shard."""
    history: str | None = None
    """Of a snapshot: the lines that may not have reached storage."""
    unsaved_seconds: float | None = None
    """Of a snapshot: how long the run had trained since its last checkpoint."""

    @property
    def saved(self) -> Saved:
        return Saved(step=self.state.step, time=self.time)


Manifests = dict[str, CheckpointManifest | None]
"""The committed checkpoints by their folders' names, newest first. A damaged manifest is None."""


def checkpoint_name(step: int, fence: int, *, from_memory: bool = False) -> str:
    """Two rounds never write to one folder, not even for the same step."""
    return f"step-{step:08d}-fence-{fence}{'-snapshot' * from_memory}"


def place_of(name: str) -> tuple[int, int]:
    """A checkpoint's fence and step, by which the later of two is told."""
    match = CHECKPOINT_NAME.fullmatch(name)
    assert match
    return int(match["fence"]), int(match["step"])


def newest_first(checkpoints: Folder) -> list[str]:
    """The folders of checkpoints, committed or not."""
    names = filter(CHECKPOINT_NAME.fullmatch, checkpoints.names())
    return sorted(names, key=lambda name: (place_of(name), name), reverse=True)


def highest_fence(checkpoints: Folder) -> int:
    """A round must have a higher one, or its checkpoints would sort as the oldest and be pruned."""
    return max((place_of(name)[0] for name in newest_first(checkpoints)), default=0)


def manifests(checkpoints: Folder) -> Manifests:
    found: Manifests = {}
    for name in newest_first(checkpoints):
        try:
            if manifest := read_manifest(checkpoints / name):
                found[name] = manifest
        except DamagedCheckpointError:
            found[name] = None
    return found


def committed(checkpoints: Folder) -> Iterator[Saved]:
    """Newest first. One whose manifest is damaged has its folder's step, and no time."""
    for name, manifest in manifests(checkpoints).items():
        yield manifest.saved if manifest else Saved(step=place_of(name)[1], time=0)


def await_shards(folder: Folder, shards: int) -> None:
    """Before a commit, whose pruning would delete whole checkpoints for one that is not."""
    deadline = time.monotonic() + _SHARDS_SECONDS

    def look() -> None:
        if missing := sorted({*map(shard_file, range(shards))} - {*folder.names()}):
            kind = ShardLostError if time.monotonic() > deadline else outages.StorageAwayError
            raise kind(f"{folder.uri}/{missing[0]} was written, and is not there.")

    outages.patiently(look)


def _checksum_of(fields: dict[str, Any]) -> int:
    return crc32(json.dumps(fields, sort_keys=True).encode())


def write_shard(
    folder: Folder, index: int, tensors: Mapping[str, torch.Tensor], tick: Callable[[], None]
) -> int:
    """Write one shard's rows, and return the checksum for the manifest."""
    checksums = {}
    for name, tensor in tensors.items():
        checksums[name] = str(checksum(tensor))
        tick()
    size = sum(tensor.nbytes for tensor in tensors.values())
    write = partial(write_tensors, tensors=tensors, metadata=checksums, tick=tick)
    return folder.stream(shard_file(index), write, size)


def encode_manifest(manifest: CheckpointManifest) -> bytes:
    fields = manifest.to_dict()
    return json.dumps(fields | {"checksum": _checksum_of(fields)}, indent=1).encode()


def commit(folder: Folder, manifest: CheckpointManifest) -> None:
    folder.write(MANIFEST_FILE, encode_manifest(manifest))


def read_manifest(folder: Readable) -> CheckpointManifest | None:
    """None for a checkpoint that was never committed."""
    try:
        fields = dict(json.loads(bytes(folder.read(MANIFEST_FILE))))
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


@contextmanager
def _finding_damage() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"a shard is missing: {error}") from error
    except UnreadableFileError as error:
        raise DamagedCheckpointError(str(error)) from error


@_finding_damage()
def open_shard(folder: Readable, manifest: CheckpointManifest, index: int) -> TensorFile:
    file = TensorFile(folder, shard_file(index))
    if file.header_checksum != manifest.header_checksums[index]:
        raise DamagedCheckpointError(f"the header of {file.name} fails its checksum")
    return file


def _check_tensor(file: TensorFile, key: str, found: int) -> None:
    if str(found) != file.metadata[key]:
        raise DamagedCheckpointError(f"{key} in {file.name} fails its checksum")


@_finding_damage()
def copy_shard(source: Readable, target: Folder, index: int, manifest: CheckpointManifest) -> None:
    """It appears only if all of it is as it was written."""
    file = open_shard(source, manifest, index)

    def write(copy: IO[bytes]) -> None:
        copy.write(file.read_bytes(0, file.data_start))
        for key in file:
            span, so_far = file.span(key, range(math.prod(file.shape(key) or ()))), 0
            for start in span[::READ_BYTES]:
                copy.write(data := file.read_bytes(start, min(start + READ_BYTES, span.stop)))
                so_far = crc32(data, so_far)
            _check_tensor(file, key, so_far)

    target.stream(file.name, write, source.size(file.name))


def pieces_for(
    slices: Mapping[str, Slice], folder: Readable, manifest: CheckpointManifest
) -> list[TensorRange]:
    """What a rank must read: the shards' tensors with its rows, whole, to match their checksums."""
    shards, open_one = len(manifest.header_checksums), partial(open_shard, folder, manifest)
    needed = sorted({index for target in slices.values() for index in _holders(target, shards)})
    with ThreadPoolExecutor(READERS) as pool:
        files = dict(zip(needed, pool.map(open_one, needed), strict=True))
    pieces = []
    for name, target in slices.items():
        for index in _holders(target, shards):
            held = shard_rows(target.shape[0], index, shards)
            if files[index].shape(name) != (len(held), *target.shape[1:]):
                raise DamagedCheckpointError(f"{name} is missing, or not of this model's shape")
            values = target.values_in(held)
            pieces.append(TensorRange(files[index], name, range(len(values)), target, values.start))
    return pieces


@_finding_damage()
def read_into(
    slices: Mapping[str, Slice],
    folder: Readable,
    manifest: CheckpointManifest,
    tick: Callable[[], None],
) -> None:
    """Fill this rank's slices from whichever shards hold their rows. On an error they are junk."""
    so_far = 0

    def verify(piece: TensorRange, values: torch.Tensor) -> None:
        nonlocal so_far
        so_far = checksum(values, so_far if piece.values.start else 0)
        if piece.values.stop == math.prod(piece.file.shape(piece.key) or ()):
            _check_tensor(piece.file, piece.key, so_far)
        tick()

    read_pieces(pieces_for(slices, folder, manifest), verify)
