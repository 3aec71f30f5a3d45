"""Step reports, in the output folder's `suspects/`: the only place with a suspect step's text."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

from transformers import PreTrainedTokenizerBase

from mptj_api import uris
from mptj_api.protocol.up import SuspectStep
from mptj_api.wire import Record, finite
from mptj_trainer.data import IGNORED, Rows
from mptj_trainer.output.stored import Stored, write_record
from mptj_trainer.ranks.world import World
from mptj_trainer.step.suspects.explanation import RowFigures
from mptj_trainer.stores.folders import Folder

_WRITE_SECONDS = 1
"""How long training waits for storage to take a report."""
_LAST_WRITE_SECONDS = 10
"""How long a stop waits for the last report."""
_FILES_SHOWN = 100


class ShownRow(Record):
    """One row of a report. Figures that are not finite are left out."""

    row: int
    stands_out: bool
    targets: int
    loss: float | None
    gradient_ratio: float | None
    source: str
    files: list[str]
    more_files: int | None
    text: str


class StepReport(Stored):
    step: int
    verdict: str
    message: str
    module: str | None
    rows: list[ShownRow]


def report_name(step: int) -> str:
    return f"suspects/step-{step:08d}.json"


class StepReports:
    """Writes reports on a thread of the lead, so that storage that is away holds up no step."""

    def __init__(
        self, world: World, output: Folder, rows: Rows, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._world, self._output, self._rows, self._tokenizer = world, output, rows, tokenizer
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="step-reports")
        self._writing: Future[None] | None = None

    def add(self, suspect: SuspectStep, rows: list[RowFigures], module: str | None) -> None:
        if self._world.is_lead:
            self._writing = self._writer.submit(self._write, suspect, rows, module)
            wait([self._writing], _WRITE_SECONDS)

    def wait(self, *, patiently: bool) -> None:
        if self._writing:
            wait([self._writing], None if patiently else _LAST_WRITE_SECONDS)

    def _write(self, suspect: SuspectStep, rows: list[RowFigures], module: str | None) -> None:
        name = report_name(suspect.step)
        try:
            report = StepReport(
                step=suspect.step,
                verdict=suspect.verdict,
                message=suspect.message,
                module=module,
                rows=[self._show(row) for row in rows],
            )
            write_record(report, self._output, name)
        except Exception as error:  # No run is to end for want of an explanation.
            self._world.warn(f"{name} could not be written: {type(error).__name__}.")

    def _show(self, figures: RowFigures) -> ShownRow:
        batch = self._rows.batch([figures.row])
        tokens = [*batch.inputs[0, : batch.tokens], batch.targets[0, batch.tokens - 1]]
        known = len(self._tokenizer)  # Files of tokens need not be this tokenizer's.
        origin = self._rows.origin(figures.row)
        files = [
            uris.redact(piece.file.uri)
            + f", bytes {piece.start} to {piece.end}" * (not piece.whole)
            for piece in origin.pieces
        ]
        return ShownRow(
            row=figures.row,
            stands_out=figures.stands_out,
            targets=figures.targets,
            loss=finite(figures.loss),
            gradient_ratio=finite(figures.gradient),
            source=origin.place,
            files=files[:_FILES_SHOWN],
            more_files=len(files[_FILES_SHOWN:]) or None,
            text=str(self._tokenizer.decode([int(t) for t in tokens if IGNORED < t < known])),
        )
