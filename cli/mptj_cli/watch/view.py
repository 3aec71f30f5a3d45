"""`mptj watch` on a terminal. Status is shown through `Text` alone, which reads no markup."""

from dataclasses import dataclass
from functools import partial

from rich.columns import Columns
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from mptj_api.protocol.bounds import tidy_message
from mptj_api.reasons import Reason
from mptj_api.status import JobProgress, Phase
from mptj_cli.watch import words
from mptj_cli.watch.plot import Plot
from mptj_cli.watch.state import Watched

MIN_PLOT_ROWS = 6
MAX_PLOT_ROWS = 20
_PHASE_COLORS = {
    Phase.PENDING: "yellow",
    Phase.RUNNING: "cyan",
    Phase.RECOVERING: "magenta",
    Phase.SUSPENDED: "blue",
    Phase.SUCCEEDED: "green",
    Phase.FAILED: "red",
}
_REASON_COLORS: dict[str, str] = {
    Reason.COMPLETED: "green",
    **dict.fromkeys((Reason.SCALED, Reason.SUSPENDED, Reason.STOPPED), "blue"),
    **dict.fromkeys((Reason.EVICTED, Reason.PREEMPTED, Reason.POD_DELETED), "yellow"),
    Reason.STRAGGLER: "yellow",
}


@dataclass(frozen=True)
class JobView:
    """Lays itself out at each refresh, so it follows the clock and the terminal's size."""

    job: Watched

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        def rows(parts: list[RenderableType]) -> int:
            return len(console.render_lines(Group(*parts), options.update(height=None)))

        height = options.size.height - 1  # the cursor's line
        status = self.job.status
        top: list[RenderableType] = [self._heading(), *self._notices(console, height // 4)]
        if status.progress:
            top += ["", self._bar(status.progress), "", self._figures(status.progress)]
            top += self._latest(status.progress, console, min(height - rows(top), height // 6))
        rounds = min(len(status.rounds), max(height // 6, 1), height - rows(top) - 2)
        bottom: list[RenderableType] = ["", self._rounds(rounds)] if rounds > 0 else []
        if logged := [ended for ended in status.rounds if ended.log]:
            log = Text(words.log(logged[-1]), "dim", overflow="fold")
            if self.job.over or rows([*top, *bottom, log]) <= height:
                bottom.append(log)
        room = min(height - rows(top + bottom) - 1, MAX_PLOT_ROWS)
        plots = ["", self._plots(room)] if status.progress and room >= MIN_PLOT_ROWS else []
        yield Group(*top, *plots, *bottom)

    def _heading(self) -> RenderableType:
        job, phase = self.job, self.job.status.phase
        title = Text.assemble(
            (f" {phase} ", f"bold reverse {_PHASE_COLORS[phase]}"),
            (f" {job.namespace}/", "dim"),
            (job.name, "bold"),
        )
        if job.activity:
            title.append(f"  {tidy_message(job.activity)}", "cyan")
        facts = Text(" · ").join(map(Text, words.placement(job)))
        grid = Table.grid(Column(overflow="fold"), Column(justify="right"), padding=(0, 2))
        grid.expand = True
        grid.add_row(title, facts)
        return grid

    def _notices(self, console: Console, most_rows: int) -> list[Text]:
        job = self.job
        color = _PHASE_COLORS[job.status.phase] if job.status.phase.finished else "yellow"
        notices = [(job.deleted and words.DELETED, "bold red"), (job.outage, "bold red")]
        notices += [(reason, color) for reason in words.reasons(job)]
        notices += [(hint, "bold") for hint in words.retry_hint(job)]
        lines = [
            line
            for text, style in notices
            if text
            for line in Text(text, style).wrap(console, console.width, overflow="fold")
        ]
        # With no progress to show, or no refresh to come, the whole reason is worth the room.
        if len(lines) > most_rows and job.status.progress and not job.over:
            lines[most_rows - 1 :] = [Text("… `kubectl describe` shows the rest.", "dim")]
        return lines

    def _bar(self, progress: JobProgress) -> RenderableType:
        phase = self.job.status.phase
        if progress.of_script and not progress.total_steps:
            return Text(words.step_of_all(progress, ","))
        total = max(progress.total_steps, progress.step, 1)
        figures = Text.assemble(
            (f"{100 * progress.step // total:3}%", "bold"),
            f"  {words.step_of_all(progress, ',')}",
        )
        if phase is Phase.RUNNING and progress.eta_seconds:
            figures.append(f"  ETA {words.duration(progress.eta_seconds)}", "cyan")
        color = _PHASE_COLORS[phase]
        grid = Table.grid(Column(ratio=1), Column(no_wrap=True), padding=(0, 1), expand=True)
        grid.add_row(
            ProgressBar(total, progress.step, complete_style=color, finished_style=color), figures
        )
        return grid

    def _figures(self, progress: JobProgress) -> RenderableType:
        status = self.job.status
        figures = {"loss": words.loss(progress.loss) if words.has_loss(progress) else "-"}
        speed = progress.tokens_per_second if status.phase is Phase.RUNNING else None
        figures["tokens/s"] = "-" if speed is None else f"{speed:,.0f}"
        figures["loss scale"] = words.loss_scale(progress.loss_scale or 1)
        figures["skipped"] = f"{sum(count for _, count in status.totals.skips):,}"
        saved = {"last checkpoint": words.age(status.last_checkpoint)}
        if not (status.phase.finished or progress.of_script):
            saved["last snapshot"] = words.age(status.last_snapshot)
        saved["steps redone"] = f"{status.totals.steps_redone:,}"
        cells = (
            Text.assemble((label, "dim"), "\n", (value, "bold"))
            for label, value in (figures | saved).items()
        )
        return Columns(cells, padding=(0, 2), expand=True)

    def _latest(self, progress: JobProgress, console: Console, most_rows: int) -> list[Text]:
        """The rate, norm and epoch, and then as much of the evaluation as there is room for."""
        learning = Text("  ").join(
            Text.assemble((f"{label} ", "dim"), (value, "bold"))
            for label, value in words.learning(progress).items()
        )
        texts = filter(None, (learning, Text(words.evaluation(progress))))
        lines = [line for text in texts for line in text.wrap(console, console.width)]
        if most_rows < 1:
            return []
        if len(lines) > most_rows:
            lines[most_rows - 1].truncate(console.width - 1)
            lines[most_rows - 1].append("…")
        return lines[:most_rows]

    def _plots(self, height: int) -> RenderableType:
        history = self.job.history
        losses = [(point.step, point.loss) for point in history if point.loss is not None]
        speeds = [(point.step, speed) for point in history if (speed := point.tokens_per_second)]
        plots = {"loss": Plot(losses, "magenta"), "tokens/s": Plot(speeds, "green", from_zero=True)}
        grid = Table.grid(Column(ratio=1), Column(ratio=1), expand=True)
        panel = partial(Panel, title_align="left", height=height, border_style="dim")
        grid.add_row(*(panel(plot, title=title) for title, plot in plots.items()))
        return grid

    def _rounds(self, most: int) -> RenderableType:
        rounds = self.job.status.rounds[-most:]
        has_layouts = any(map(words.split_layout, rounds))
        table = Table(
            *(Column(name, justify="right", no_wrap=True) for name in ("round", "workers", "ran")),
            *([Column("layout", no_wrap=True)] if has_layouts else []),
            Column("ended by", no_wrap=True, max_width=16),
            Column("steps lost", justify="right", no_wrap=True),
            Column(ratio=1, no_wrap=True),
            box=None,
            expand=True,
            header_style="dim",
            pad_edge=False,
        )
        for ended in rounds:
            layout = ended.layout.describe() if ended.layout else "-"
            table.add_row(
                str(ended.round),
                str(ended.workers),
                words.duration(ended.end_time.timestamp() - ended.start_time.timestamp()),
                *([layout] if has_layouts else []),
                Text(tidy_message(ended.reason), _REASON_COLORS.get(ended.reason, "red")),
                f"{ended.steps_lost:,}",
                Text(words.aftermath(ended)),
            )
        return table
