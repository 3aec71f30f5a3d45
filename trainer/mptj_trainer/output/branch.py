"""The checkpoint of another run that a branch begins from. That run's folder is only read."""

from collections.abc import Callable, Mapping
from itertools import zip_longest

from mptj_api.errors import BadInputError
from mptj_api.spec import FromCheckpointSpec
from mptj_trainer.data.sampling.order import apportion, whole_weights
from mptj_trainer.output.checkpoint_export.choice import best_saved
from mptj_trainer.output.checkpoints import checkpoint
from mptj_trainer.output.checkpoints.checkpoint import CheckpointManifest, RunState
from mptj_trainer.output.run import Run
from mptj_trainer.output.stored import read_record
from mptj_trainer.ranks.world import World
from mptj_trainer.stores import refusals
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.run_folder import CHECKPOINTS, RUN_FILE
from mptj_trainer.stores.tensor_files import Slice

_MOST_LISTINGS = 5


def rows_before(output: Folder, source: RunState) -> list[int] | None:
    """Return the rows that the branch in `output` passes over, from each training source."""
    run = read_record(Run, output, RUN_FILE)
    if not (run and (order := run.source_order)):
        return None
    drawn = apportion(source.step * order.batch_size, whole_weights(order.weights))
    return list(map(sum, zip_longest(drawn, source.earlier_rows or (), fillvalue=0)))


def pin_best(run: Run, source: FromCheckpointSpec | None, warn: Callable[[str], None]) -> Run:
    """Return a run's record with the step that `step: best` stands for, which is chosen once."""
    if not (source and source.step == "best") or run.best_of_source is not None:
        return run
    with refusals.reading(source.uri):
        step, _, warning = best_saved(
            Folder.at(source.uri),
            dict(_checkpoints_of(source.uri)),
            otherwise="Set model.fromCheckpoint.step to",
        )
    if warning:
        warn(f"In {source.uri}: {warning}")
    return run.but(best_of_source=step)


def _checkpoints_of(uri: str) -> dict[str, CheckpointManifest]:
    manifests = checkpoint.manifests(Folder.at(uri) / CHECKPOINTS)
    if not (found := {name: each for name, each in manifests.items() if each}):
        raise BadInputError(
            f"The run in {uri} has no checkpoint to branch from. If it is live, wait for one, "
            "or suspend it. If it has finished, name its model folder as model.uri."
        )
    return found


class BranchPoint:
    """All ranks make one, and call `load`."""

    def __init__(self, world: World, source: FromCheckpointSpec, output: Folder) -> None:
        """`output` is the branch's own folder."""
        self._world, self._source, self._output = world, source, output
        self._folder = Folder.at(source.uri) / CHECKPOINTS
        self._manifests = self._list()

    @property
    def newest(self) -> RunState:
        return next(iter(self._manifests.values())).state

    def load(self, slices: Mapping[str, Slice]) -> RunState:
        """Fill them from the newest that is whole."""
        tried, problem = set[str](), ""
        for _ in range(_MOST_LISTINGS):
            for name in (name for name in self._manifests if name not in tried):
                tried.add(name)
                if not (problem := self._world.first_error(self._read(name, slices))):
                    return self._manifests[name].state
                self._world.warn(f"Skipping {problem}.")
            self._manifests = self._list()  # A live run may have pruned them all, and saved others.
        raise BadInputError(
            f"The branch can't begin from {problem}. Name another model.fromCheckpoint.step, and "
            "check that model.config changes no size."
        )

    def _read(self, name: str, slices: Mapping[str, Slice]) -> str:
        folder = self._folder / name
        try:
            with refusals.reading(self._source.uri):
                checkpoint.read_into(slices, folder, self._manifests[name], self._world.tick)
        except checkpoint.DamagedCheckpointError as error:
            return f"{folder.uri}: {error}"
        return ""

    def _list(self) -> dict[str, CheckpointManifest]:
        look = refusals.reading(self._source.uri)(self._look)
        return self._world.from_lead(dict[str, CheckpointManifest], look)

    def _look(self) -> dict[str, CheckpointManifest]:
        uri, step = self._source.uri, self._source.step
        found = _checkpoints_of(uri)
        wanted = {name: each for name, each in found.items() if step in (None, each.state.step)}
        if not wanted:
            cure = self._cure_for_missing_step({each.state.step for each in found.values()})
            raise BadInputError(f"The run in {uri} has no checkpoint of step {step}. {cure}")
        return wanted

    def _cure_for_missing_step(self, saved_steps: set[int]) -> str:
        # The spec has a number in place of `best` by now, so only the run's record can tell.
        run = read_record(Run, self._output, RUN_FILE)
        if run and run.best_of_source is not None:
            # A new job keeps the step of a branch that has a checkpoint, even a damaged one.
            where = ", with an empty output folder," if (self._output / CHECKPOINTS).names() else ""
            return (
                "That step was the best when the branch first started, and has been pruned since. "
                f"Create the job anew{where} to choose the best step again."
            )
        steps = ", ".join(map(str, sorted(saved_steps)))
        return f"Set model.fromCheckpoint.step to one of {steps}."
