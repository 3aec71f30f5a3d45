"""What `mptj run` shows: a progress bar on a terminal, and plain lines elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from mptj_api.status import JobProgress
from mptj_cli.run.local_job import Audience
from mptj_trainer.agent.lines import Narrator, figures
from mptj_trainer.ranks.channel import RankEvent


class Lines:
    def __init__(self) -> None:
        self._narrator = Narrator()

    def hear(self, event: RankEvent) -> None:
        for line in self._narrator.everything(event):
            self.say(line)

    def say(self, line: str) -> None:
        print(line, flush=True)


class Bar:
    def __init__(self, progress: Progress) -> None:
        self._narrator, self._progress = Narrator(), progress
        self._task = progress.add_task("starting", total=None, figures="")

    def hear(self, event: RankEvent) -> None:
        for line in self._narrator.milestones(event):
            self.say(line)
        self._progress.update(self._task, description=event.activity, completed=event.step)
        if setup := event.setup:
            self._progress.update(
                self._task, total=setup.total_steps, completed=setup.resumed_from_step
            )
        if event.progress:
            left = timedelta(seconds=JobProgress.of(event.progress).eta_seconds or 0)
            self._progress.update(self._task, figures=f"{left}  {figures(event.progress)}")

    def say(self, line: str) -> None:
        self._progress.console.print(line, markup=False, highlight=False)


@contextmanager
def audience_for(console: Console) -> Iterator[Audience]:
    if not console.is_terminal:
        yield Lines()
        return
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}"),
        BarColumn(bar_width=None),
        MofNCompleteColumn(),
        TextColumn("{task.fields[figures]}"),
    )
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
        yield Bar(progress)
