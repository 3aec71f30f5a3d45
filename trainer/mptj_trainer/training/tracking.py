"""A round's record of its job's settings, and its trackers. The lead alone acts."""

import posixpath
from pathlib import Path

from mptj_api.protocol.down import Assignment, Roster
from mptj_api.spec import JobSpec
from mptj_trainer.output import starts
from mptj_trainer.output.fence import Fence
from mptj_trainer.output.run import Done
from mptj_trainer.output.sinks.trackers.base import TrackedRun
from mptj_trainer.output.sinks.trackers.followers import Followers
from mptj_trainer.ranks.world import World
from mptj_trainer.stores.run_folder import FENCES


class Tracking:
    def __init__(
        self,
        assignment: Assignment,
        roster: Roster,
        world: World,
        fence: Fence,
        spec: JobSpec,
        run_id: str,
        scratch: Path,
    ) -> None:
        self._world, self._output = world, fence.guarded
        self._trackers = spec.output.report_to or []
        self._followers: Followers | None = None
        start = starts.record(assignment, roster, fence, spec) if world.is_lead else None
        # The runs of a sweep may share their job's name, but never their folder.
        names = dict.fromkeys([assignment.name, posixpath.basename(fence.output.path)])
        self._run = TrackedRun(
            id=run_id,
            name="/".join(names),
            output=fence.output.uri,
            fence=fence.mark.number,
            fence_file=f"{FENCES}/{fence.mark.file_name}",
            scratch=str(scratch),
            spec=start.settings if start else {},
        )

    def follow(self, done: Done | None = None) -> None:
        """Once the history has been rewound, or the run is found to be `done`."""
        if not (self._trackers and self._world.is_lead):
            return
        run = self._run
        if done and (start := starts.in_force(self._output, done.checkpoint.time)):
            run = run.but(spec=start.settings)
        self._followers = Followers(self._trackers, run, self._world.channel)

    def finish(self) -> None:
        """All ranks call this."""
        if self._followers:
            self._followers.close(finished=True)
        if self._trackers:
            self._world.meet()

    def stop(self) -> None:
        """A stop that is part of a recovery waits for no tracker: the next round catches up."""
        if self._followers and self._world.channel.must_checkpoint:
            self._followers.close(finished=False)
