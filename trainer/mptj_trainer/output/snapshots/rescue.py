"""Between rounds: writing a snapshot to storage, where it is a checkpoint like any other.

Any number of workers may do this at once. Each writes whatever is still missing, its own shards
first, so none depends on another to finish.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from mptj_api.errors import BadInputError
from mptj_api.protocol.down import Assignment
from mptj_api.protocol.figures import Saved
from mptj_trainer.output.checkpoints import checkpoint, retention
from mptj_trainer.output.checkpoints.checkpoint import CheckpointManifest, DamagedCheckpointError
from mptj_trainer.output.fence import Fence
from mptj_trainer.output.owner import OwnerLease
from mptj_trainer.output.snapshots import recall
from mptj_trainer.ranks.channel import Channel
from mptj_trainer.snapshot_buffers.holders import Holders, Whereabouts
from mptj_trainer.stores import outages
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.run_folder import CHECKPOINTS, shard_file

_LOOK_AGAIN_SECONDS = 1.0


def rescue(
    assignment: Assignment, holders: Holders, found: Whereabouts, channel: Channel
) -> Saved | None:
    """Returns once storage has the snapshot or something later, or the run has no use for it."""
    output = Folder.at(assignment.job_spec().output.uri)
    outages.wait_from_now_on(_LOOK_AGAIN_SECONDS)
    outages.trust("")
    while not (saved := _as_new(output / CHECKPOINTS, found)):
        fence = Fence.standing(output)
        if fence.mark.job != assignment.uid or recall.is_void(found.snapshot, fence.output):
            return None
        if fence.mark.round > holders.roster.round:
            if not holders.roster.snapshot_port:
                return None
            time.sleep(_LOOK_AGAIN_SECONDS)  # That round may yet read from this worker.
            continue
        try:
            _store(assignment, holders, found, fence, channel)
        except (BadInputError, DamagedCheckpointError):
            # A later round has come, or a peer has finished and gone.
            if Fence.standing(output) == fence and not _as_new(output / CHECKPOINTS, found):
                raise
    return saved


def _as_new(checkpoints: Folder, found: Whereabouts) -> Saved | None:
    for name in checkpoint.newest_first(checkpoints):
        with suppress(DamagedCheckpointError):
            late_enough = checkpoint.place_of(name) >= found.snapshot
            if late_enough and (manifest := checkpoint.read_manifest(checkpoints / name)):
                return manifest.saved
    return None


def _store(
    assignment: Assignment, holders: Holders, found: Whereabouts, fence: Fence, channel: Channel
) -> None:
    if not (manifest := recall.read_manifest(holders, found)):
        raise DamagedCheckpointError("its manifest fails its checksum")
    name = checkpoint.checkpoint_name(found.snapshot.step, found.snapshot.fence, from_memory=True)
    folder, roster = fence.guarded / CHECKPOINTS / name, holders.roster
    first = roster.rank * found.shards // roster.size

    def precedence(index: int) -> tuple[bool, int]:
        elsewhere = roster.own_address not in found.holders[shard_file(index)]
        return elsewhere, (index - first) % found.shards

    lease = OwnerLease(fence, assignment, leaving=lambda: True)
    retention.sweep_uncommitted(fence.guarded / CHECKPOINTS, but=name)
    with ThreadPoolExecutor(len(holders.buffers.shards)) as pool:
        store = partial(_store_shard, holders, found, manifest, folder)
        list(pool.map(store, sorted(range(found.shards), key=precedence)))
    checkpoint.await_shards(folder, found.shards)
    checkpoint.commit(folder, manifest)
    keep = (channel.settings or assignment.job_spec().output).keep_checkpoints
    retention.prune(fence.guarded / CHECKPOINTS, keep, ())
    lease.give_up(for_good=False)


def _store_shard(
    holders: Holders, found: Whereabouts, manifest: CheckpointManifest, folder: Folder, index: int
) -> None:
    if folder.exists(shard_file(index)):
        return
    *others, last = recall.ways_to_read(holders, found)
    for files in others:
        with suppress(DamagedCheckpointError):
            checkpoint.copy_shard(files, folder, index, manifest)
            return
    checkpoint.copy_shard(last, folder, index, manifest)
