"""A round's first act: find the run that status knows of, wait for its turn, and fence it."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from mptj_api.errors import BadInputError
from mptj_api.protocol.down import Assignment, Roster
from mptj_api.protocol.figures import Saved
from mptj_api.spec import JobSpec
from mptj_trainer.output import identity, overlap, owner, run, starts
from mptj_trainer.output.branch import pin_best
from mptj_trainer.output.checkpoints import checkpoint, retention
from mptj_trainer.output.checkpoints.retention import ROLLBACK_FILE, Rollback
from mptj_trainer.output.fence import Fence, Mark
from mptj_trainer.output.owner import OwnerLease
from mptj_trainer.output.sinks import history_files
from mptj_trainer.output.stored import read_record, write_record
from mptj_trainer.ranks.world import World
from mptj_trainer.stores import failures, outages, refusals
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.run_folder import CHECKPOINTS, DONE_FILE, OWN_FOLDERS, RUN_FILE

_STALE_LISTING_SECONDS = 60
"""How long NFS may remember an old listing."""
_STREAMED = (*(f"{name}/" for name in OWN_FOLDERS), history_files.FILE)


def claim_output(
    assignment: Assignment, roster: Roster, world: World
) -> tuple[run.Run, Fence, OwnerLease | None]:
    """All ranks call this. Only the lead gets a lease."""
    spec, lease = assignment.job_spec(), None
    output = Folder.at(spec.output.uri)
    patience = min(_STALE_LISTING_SECONDS, spec.recovery.stall_timeout_seconds)
    if roster.last_checkpoint:
        outages.trust("")  # This job has trained, so its paths and keys were right.

    def claim() -> tuple[run.Run, Mark]:
        nonlocal lease
        overlap.refuse_inputs_in_output(spec)
        look = _looking_for(roster.last_checkpoint, output, patience, world)
        record, mark = _fence_in_turn(replace(output, guard=look), assignment, roster, world)
        fence = Fence(output, mark)
        for name in _STREAMED:
            fence.guarded.discard_unfinished(name)
        lease = OwnerLease(fence, assignment, lambda: world.channel.stop_requested)
        if identity.replaces_untrained_run(fence.guarded, record):
            history_files.delete(fence.guarded)
            retention.delete_all(fence.guarded / CHECKPOINTS)
        write_record(record, fence.guarded, RUN_FILE)
        return record, mark

    record, mark = world.from_lead(tuple[run.Run, Mark], refusals.writing(output)(claim))
    outages.trust(f"{output.uri}/")
    fence = Fence(output, mark)
    fence.prove_shared(patience, has_trained=roster.last_checkpoint is not None)
    return record, fence, lease


def _fence_in_turn(
    output: Folder, assignment: Assignment, roster: Roster, world: World
) -> tuple[run.Run, Mark]:
    """In this order, a job that is refused does not fence out the one that belongs here.

    A write that failed is not simply made again: by then it may be another's turn.
    """

    spec = assignment.job_spec()

    @cache
    def pin(_last_owner: str | None) -> run.Run:
        in_recovery = starts.has_started(output, assignment.uid)
        record = identity.identify(
            output, spec, assignment.uid, world.tick, in_recovery=in_recovery
        )
        if not in_recovery and run.holds_results(output):
            _answer_new_files(record, spec, output, world)
        return pin_best(record, spec.model.from_checkpoint, world.warn)

    def identify(last_owner: str | None) -> run.Run:
        record = pin(last_owner)
        if not run.holds_results(output):
            return record.but(keep_best=spec.output.keep_best)
        if not output.exists(DONE_FILE):
            starts.refuse_changed_copy(output, assignment)
        keep_best = record.keep_best if spec.output.keep_best is None else spec.output.keep_best
        return record.but(keep_best=starts.kept_best(output) if keep_best is None else keep_best)

    def attempt() -> tuple[run.Run, Mark]:
        output.check()
        if output.exists(RUN_FILE):
            outages.trust(f"{output.uri}/")
        while True:  # Pinning a new run's files takes a while, in which another job may come.
            last = owner.await_turn(output, assignment, world)
            record = identify(last.job if last else None)
            now = owner.read_owner(output)
            if now == last or (now and now.job == assignment.uid):
                break
        used = checkpoint.highest_fence(output / CHECKPOINTS)
        put_up = partial(Fence.put_up, output, assignment.uid, roster.round, above=used)
        try:
            return record, put_up().mark
        except OSError as error:
            if not failures.is_full(error):
                raise
        # The one deletion with no fence, for which there is no room. It is this job's turn.
        # No shard has been read yet, so the newest checkpoint may be damaged.
        keep = max(spec.output.keep_checkpoints, 2)
        retention.prune(output / CHECKPOINTS, keep, ())
        return record, put_up().mark

    return outages.patiently(attempt)


def _answer_new_files(record: run.Run, spec: JobSpec, output: Folder, world: World) -> None:
    """Refuse a new job that expects a finished run to read new files. Else name those files."""
    if not (problem := identity.new_files_problem(record, spec)):
        return
    if output.exists(DONE_FILE) and not record.is_of_earlier_release:
        raise BadInputError(problem)
    world.warn(problem)


def _looking_for(
    known: Saved | None, output: Folder, patience: float, world: World
) -> Callable[[], None]:
    """A guard that takes the folder for away while it lacks the checkpoint that status knows.

    With an earlier one to go on from, the wait is short. Without one it has no end.
    """
    first_missed, warn_once = cache(time.monotonic), cache(world.warn)

    def look() -> None:
        if known is None:
            return
        if not output.exists(RUN_FILE):
            raise outages.StorageAwayError(
                f"{output.uri} is missing, emptied or unmounted, and this job has trained there."
            )
        found = list(checkpoint.committed(output / CHECKPOINTS))
        if not known.step or any(s.step >= known.step or s.time >= known.time for s in found):
            return
        rollback = read_record(Rollback, output, ROLLBACK_FILE)
        if rollback and rollback.time >= known.time:
            return
        lacking = f"{output.uri} lacks the checkpoint of step {known.step}, which was saved there."
        if not found or time.monotonic() < first_missed() + patience:
            raise outages.StorageAwayError(lacking)
        warn_once(f"{lacking} It was damaged or deleted: going on from step {found[0].step}.")

    return look
