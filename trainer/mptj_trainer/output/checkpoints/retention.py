"""Which checkpoints to delete. Only the lead does, and only behind its fence."""

from collections.abc import Collection
from itertools import dropwhile, takewhile

from mptj_trainer.output.checkpoints.checkpoint import (
    MANIFEST_FILE,
    DamagedCheckpointError,
    newest_first,
    read_manifest,
)
from mptj_trainer.stores.folders import Folder


def _health(checkpoints: Folder, damaged: Collection[str]) -> dict[str, bool | None]:
    """For each folder, newest first: was its last step applied? None if it is of no use at all."""
    health: dict[str, bool | None] = {}
    for name in newest_first(checkpoints):
        try:
            manifest = None if name in damaged else read_manifest(checkpoints / name)
        except DamagedCheckpointError:
            manifest = None
        health[name] = manifest.state.numerics.healthy if manifest else None
    return health


def _delete(checkpoints: Folder, name: str) -> None:
    # The manifest goes first: a half-deleted checkpoint must not look committed.
    (checkpoints / name).remove(MANIFEST_FILE)
    checkpoints.remove(name)


def prune(checkpoints: Folder, keep: int, damaged: Collection[str]) -> None:
    """After a commit: keep the newest few and the last healthy one."""
    health = _health(checkpoints, damaged)
    usable = [name for name, healthy in health.items() if healthy is not None]
    kept = {*usable[:keep], next((name for name in usable if health[name]), None)}
    # A folder beyond the newest commit could only be a later round's, and is not ours to judge.
    for name in dropwhile(lambda name: health[name] is None, health):
        if name not in kept:
            _delete(checkpoints, name)


def sweep_uncommitted(checkpoints: Folder) -> None:
    """At a round's start: free the space of saves that earlier rounds did not finish."""
    for name in newest_first(checkpoints):
        if not (checkpoints / name).exists(MANIFEST_FILE):
            checkpoints.remove(name)


def roll_back(checkpoints: Folder, damaged: Collection[str]) -> None:
    """After divergence: make the last healthy checkpoint the newest. The others learnt nothing."""
    health = _health(checkpoints, damaged)
    usable = [name for name, healthy in health.items() if healthy is not None]
    if usable and not any(health.values()) and _has_learnt(checkpoints / usable[-1]):
        usable.pop()  # Its last step was skipped, but it is better than starting over.
    for name in takewhile(lambda name: not health[name], usable):
        _delete(checkpoints, name)


def _has_learnt(folder: Folder) -> bool:
    manifest = read_manifest(folder)
    return manifest is not None and manifest.state.numerics.skipped_steps < manifest.state.step
