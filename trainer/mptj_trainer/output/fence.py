"""Fences keep a round that was given up for lost from writing beside its successor."""

import time
import uuid
from dataclasses import dataclass, replace
from typing import Self

from mptj_api.errors import BadInputError
from mptj_trainer.output.stored import Stored, read_record, write_record
from mptj_trainer.stores import outages
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.run_folder import FENCES, RUN_FILE, latest_fence_file

_LOOK_AGAIN_SECONDS = 0.25


class Mark(Stored):
    number: int
    """Rises with every round that uses the folder, whatever its job."""
    job: str
    round: int
    token: str

    @property
    def file_name(self) -> str:
        return f"{self.number:08d}.json"


def _latest(output: Folder) -> Mark | None:
    folder = output / FENCES
    while name := latest_fence_file(folder.names()):
        if mark := read_record(Mark, folder, name):
            return mark  # Otherwise a later round has just replaced it.
    return None


class TakenOverError(BadInputError):
    """The round may write no more."""


def _taken_over(output: Folder) -> BadInputError:
    return TakenOverError(
        f"A later round or another job has taken over {output.uri}, so this one writes no more. "
        "Give each job an output.uri of its own."
    )


@dataclass(frozen=True)
class Fence:
    output: Folder
    mark: Mark

    @classmethod
    def put_up(cls, output: Folder, job: str, round_number: int, *, above: int = 0) -> Self:
        """One try. `above` is a number that is known to be used, though its file may be lost."""
        last = _latest(output)
        if last and last.job == job and last.round > round_number:
            raise _taken_over(output)
        number = max(last.number if last else 0, above) + 1
        mark = Mark(number=number, job=job, round=round_number, token=uuid.uuid4().hex)
        with (output / FENCES).create(mark.file_name) as file:
            file.write(mark.as_stored())
        if last:
            (output / FENCES).remove(last.file_name)
        return cls(output, mark)

    @classmethod
    def standing(cls, output: Folder) -> Self:
        """That of the last round, of any job."""

        def look() -> Mark:
            if not (mark := _latest(output)):
                raise outages.StorageAwayError(f"{output.uri} is missing, emptied or unmounted.")
            return mark

        return cls(output, outages.patiently(look))

    @property
    def guarded(self) -> Folder:
        """The output folder, in which every try at a change first checks this fence."""
        return replace(self.output, guard=self.check)

    def check(self) -> None:
        """Raise if a later round has come. Wait, if the folder is not there at all."""
        outages.patiently(self._check_once)

    def _check_once(self) -> None:
        latest, mine = _latest(self.output), self.mark
        if latest is None and not self.output.exists(RUN_FILE):
            raise outages.StorageAwayError(f"{self.output.uri} is missing, emptied or unmounted.")
        latest = latest or _latest(self.output)  # The folder may have come back just now.
        if latest is None or (latest.job == mine.job and latest.number < mine.number):
            write_record(mine, self.output / FENCES, mine.file_name)  # A restore has lost it.
        elif latest != mine:
            raise _taken_over(self.output)

    def prove_shared(self, patience_seconds: float, *, has_trained: bool) -> None:
        """A worker that can't see the lead's fence would write its shards where nobody looks."""
        uri, cure = self.output.uri, "a ReadWriteMany claim (pvc://) or a bucket (s3://, gs://)"

        def look() -> Mark | None:
            latest = _latest(self.output)
            if latest is None and has_trained and not self.output.exists(RUN_FILE):
                raise outages.StorageAwayError(
                    f"{uri} is missing or unmounted on this worker. Workers must share it: {cure}."
                )
            return latest

        waited = 0.0  # Time in which storage was away is not counted.
        while (latest := outages.patiently(look)) != self.mark:
            if latest and latest.job == self.mark.job and latest.round > self.mark.round:
                raise _taken_over(self.output)
            if waited > patience_seconds:
                raise BadInputError(
                    f"The workers do not share {uri}: this one can't see what the lead wrote "
                    f"there. Use {cure}."
                )
            time.sleep(_LOOK_AGAIN_SECONDS)
            waited += _LOOK_AGAIN_SECONDS
