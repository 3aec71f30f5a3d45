import io

import pytest
from rich.cells import cell_len
from rich.console import Console

from mptj_api.status import CurrentRound, JobStatus, Phase
from mptj_cli.watch import words as words
from mptj_cli.watch.lines import news
from mptj_cli.watch.plot import Plot
from mptj_cli.watch.state import MAX_HISTORY, Watched
from mptj_cli.watch.view import JobView
from tests.monitoring.statuses import START, condition, ended, finished, pending, running

HOSTILE = "[bold red]loud[/] [/nothing] :smile: \x1b]0;title\x07\x1b[2J\nsecond"


def watched(*statuses, name="llama"):
    job = Watched("research", name, JobStatus())
    for status in statuses:
        job = job.updated(status, 2)
    return job


def screen(job, width=80, height=24):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(JobView(job))
    return console.file.getvalue()


def troubled():
    rounds = [ended(n, "NodeLost", message="gone " * 200, steps_lost=37) for n in range(1, 11)]
    waiting = condition("Running", "False", "NoRoom", "no node is free; " * 70)
    last = running(500, eval_loss=2.5).but(
        phase=Phase.RECOVERING, workers=0, round=10, rounds=rounds, conditions=[waiting]
    )
    return watched(*map(running, range(10, 500, 10)), last, name="n" * 63)


def test_a_running_job_shows_every_figure():
    last = running(420, eval_loss=2.5).but(round=2, rounds=[ended(1, "Evicted", steps_lost=7)])
    text = screen(watched(running(10), last))
    for fact in (
        "Running  research/llama",
        "round 2 · 2 workers · pool h100 · fp16",
        "42%  step 420/1,000  ETA 29m 00s",
        *("2.2299", "2.5000", "41,200", "32,768", "step 400, "),
    ):
        assert fact in text
    assert text.splitlines()[-1].split() == ["1", "4", "1h", "05m", "Evicted", "7"]


def test_a_waiting_job_says_why_and_has_no_eta():
    assert "NoRoom: add nodes" in screen(watched(pending("NoRoom", "add nodes")))
    text = screen(troubled())
    assert "NoRoom: no node is free" in text
    assert "ETA" not in text


def test_a_round_says_what_it_does_before_its_first_step_and_shows_its_warning():
    current = CurrentRound(members=[], lead_address="", start_time=START, asked_workers=2)
    status = running(10).but(conditions=[condition("Running", "True", "Tokenizing")])
    assert words.reasons(watched(status.but(current=current))) == ["Tokenizing"]
    stepping = current.but(step=10, warnings=["skipped a damaged checkpoint"])
    assert words.reasons(watched(status.but(current=stepping))) == [
        "Warning: skipped a damaged checkpoint"
    ]


def test_a_failed_job_shows_its_whole_reason():
    text = screen(watched(finished(Phase.FAILED, "Crashed", "trace " * 150 + "the cure")))
    assert "the cure" in text


@pytest.mark.parametrize(("width", "height"), [(80, 24), (60, 16), (120, 40), (250, 70)])
def test_the_view_fits_the_terminal(width, height):
    lines = screen(troubled(), width, height).splitlines()
    assert len(lines) < height
    assert max(map(cell_len, lines)) == width


def test_a_larger_terminal_gets_taller_plots_and_more_rounds():
    job = watched(running(10), running(500).but(rounds=troubled().status.rounds))
    small, large = screen(job), screen(job, 120, 40)
    assert 0 < small.count("│\n") < large.count("│\n")
    assert 0 < small.count("NodeLost") < large.count("NodeLost")


def test_text_from_status_is_never_markup_or_a_control_sequence():
    status = running(10).but(
        pool=HOSTILE,
        conditions=[condition("Running", "False", HOSTILE, HOSTILE)],
        rounds=[ended(1, HOSTILE, message=HOSTILE, worker=HOSTILE, node=HOSTILE, response=HOSTILE)],
    )
    job = watched(status)
    for text in (screen(job, 400), "\n".join(news(None, job))):
        assert text.count("[bold red]loud[/] [/nothing] :smile:") == 7 + ("╭" not in text)
        assert not {"\x1b", "\x07"} & set(text)
        assert "\nsecond" not in text


def plotted(points, **options):
    console = Console(file=io.StringIO(), width=12)
    lines = console.render_lines(Plot(points, "red", **options), console.options.update(height=4))
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def test_a_plot_spans_its_axes():
    top, _, bottom, _ = plotted([(1, 9.0), (2, 1.0)])
    assert top.startswith("    9 ┤⠑")
    assert bottom.startswith("    1 ┤ ")
    assert bottom.endswith("⢄")


def test_a_plot_keeps_a_spike_of_one_step():
    top = plotted([(step, 9.0 if step == 500 else 1.0) for step in range(1000)])[0]
    assert top.removeprefix("    9 ┤").strip()


@pytest.mark.parametrize("points", [[(5, 2.0)], [(1, 2.0), (9, 2.0)], [(1, 0.0), (2, 1e308)]])
def test_a_plot_takes_degenerate_data(points):
    assert any("⠁" <= dot <= "⣿" for dot in "".join(plotted(points)))


def test_a_loss_that_is_not_finite_is_said_to_be():
    assert "not finite" in screen(watched(running(10), running(20, loss=None)))


def test_steps_that_are_redone_replace_the_lost_ones():
    job = watched(running(10), running(20), running(30), running(20, loss=1.0))
    assert [(point.step, point.loss) for point in job.history] == [(10, 6.0), (20, 1.0)]


def test_a_long_history_is_bounded_and_still_covers_the_run():
    status = running(1)
    last = 2 * MAX_HISTORY
    job = watched(*(status.but(progress=status.progress.but(step=n + 1)) for n in range(last)))
    steps = [point.step for point in job.history]
    assert len(steps) <= MAX_HISTORY
    assert (steps[0], steps[-1]) == (1, last)
    assert {step * 100 // last for step in steps} >= set(range(100))


def test_plain_lines_tell_only_what_changed():
    before = watched(running(110))
    assert news(before, before) == []
    assert news(before, watched(running(120, loss=2.5, loss_scale=1))) == [
        "step 120/1000  loss 2.5000  41,200 tokens/s  ETA 44m 00s"
    ]
    crash = ended(
        1, "Crashed", worker="w1", node="n2", message="boom", steps_lost=1, response="Go."
    )
    assert news(before, watched(running(110).but(rounds=[crash]))) == [
        "round 1 ended: Crashed, 1 step lost. w1 on n2: boom - Go."
    ]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-3, "0s"), (59.6, "1m 00s"), (3 * 3600 + 300, "3h 05m"), (50 * 3600, "2d 02h")],
)
def test_duration(seconds, text):
    assert words.duration(seconds) == text


@pytest.mark.parametrize(
    ("value", "text"), [(2.41349, "2.413"), (41_234, "41.2k"), (999_999, "1M")]
)
def test_amount(value, text):
    assert words.amount(value) == text
