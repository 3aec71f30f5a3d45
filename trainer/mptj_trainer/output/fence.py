"""Fences keep a round that was given up for lost from writing beside its successor."""

import time
import uuid
from dataclasses import dataclass
from typing import Self

from mptj_api.errors import BadInputError
from mptj_trainer.output.stored import Stored, read_record, write_record
from mptj_trainer.stores.folders import Folder

FOLDER = "fences"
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
    folder = output / FOLDER
    while names := [name for name in folder.names() if name.removesuffix(".json").isdigit()]:
        if mark := read_record(Mark, folder, names[-1]):
            return mark  # Otherwise a later round has just replaced it.
    return None


def _taken_over(output: Folder) -> BadInputError:
    return BadInputError(
        f"A later round or another job has taken over {output.uri}, so this one writes no more. "
        "Give each job an output.uri of its own."
    )


@dataclass(frozen=True)
class Fence:
    output: Folder
    mark: Mark

    @classmethod
    def put_up(cls, output: Folder, job: str, round_number: int, *, above: int = 0) -> Self:
        """`above` is a number that is known to have been used, though its file may be lost."""
        last = _latest(output)
        if last and last.job == job and last.round > round_number:
            raise _taken_over(output)
        number = max(last.number if last else 0, above) + 1
        mark = Mark(number=number, job=job, round=round_number, token=uuid.uuid4().hex)
        write_record(mark, output / FOLDER, mark.file_name)
        if last:
            (output / FOLDER).remove(last.file_name)
        return cls(output, mark)

    def check(self) -> None:
        """Call before any write that a later round would mind."""
        latest = _latest(self.output)
        if latest is None:
            raise BadInputError(f"{self.output.uri} was emptied or unmounted during the run.")
        if latest != self.mark:
            raise _taken_over(self.output)

    def prove_shared(self, patience_seconds: float) -> None:
        """A worker that can't see the lead's fence would write its shards where nobody looks."""
        deadline = time.monotonic() + patience_seconds
        while (latest := _latest(self.output)) != self.mark:
            if latest and latest.job == self.mark.job and latest.round > self.mark.round:
                raise _taken_over(self.output)
            if time.monotonic() > deadline:
                raise BadInputError(
                    f"The workers do not share {self.output.uri}: this one can't see what the lead "
                    "wrote there. Use a ReadWriteMany claim (pvc://) or a bucket (s3://, gs://)."
                )
            time.sleep(_LOOK_AGAIN_SECONDS)
