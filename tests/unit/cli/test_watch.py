import io
import re
import time
from dataclasses import replace
from itertools import pairwise

import pytest
from rich.cells import cell_len
from rich.console import Console

from mptj_api.protocol.figures import Progress, Saved, Widths
from mptj_api.status import JobStatus, Phase
from mptj_api.status.memory import CurrentRound
from mptj_api.status.public import Totals
from mptj_cli.watch import words
from mptj_cli.watch.lines import news
from mptj_cli.watch.plot import Plot
from mptj_cli.watch.state import MAX_HISTORY, Watched
from mptj_cli.watch.view import JobView
from tests.monitoring.statuses import START, condition, ended, finished, pending, running

HOSTILE = "[bold red]loud[/] [/nothing] :smile: \x1b]0;title\x07\x1b[2J\nsecond"
LEARNING = {"learning_rate": 3e-4, "grad_norm": 0.71, "epoch": 1.25}
EVALUATED = {"eval_loss": 2.5, "eval_step": 400, "eval_losses": {"web": 2.25}, "best_step": 200}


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
    lost = {"message": "gone " * 200, "steps_lost": 37, "log": "/long" * 20}
    rounds = [ended(n, "NodeLost", **lost) for n in range(1, 11)]
    waiting = condition("Running", "False", "NoRoom", "no node is free; " * 70)
    last = running(500, eval_loss=2.5).but(
        phase=Phase.RECOVERING, workers=0, round=10, rounds=rounds, conditions=[waiting]
    )
    return watched(*map(running, range(10, 500, 10)), last, name="n" * 63)


def test_a_running_job_shows_every_figure():
    last = running(420, eval_loss=2.5).but(round=2, rounds=[ended(1, "Evicted", steps_lost=7)])
    last = last.with_snapshot(Saved(step=419, time=time.time() - 7200))
    text = screen(watched(running(10), last.but(totals=Totals(steps_redone=1234))))
    for fact in (
        *("step 419, 2h 00m ago", "1,234"),
        "Running  research/llama",
        "round 2 · 2 workers · pool h100 · fp16",
        "42%  step 420/1,000  ETA 29m 00s",
        *("2.2299", "2.5000", "41,200", "32,768", "step 400, "),
    ):
        assert fact in text
    assert text.splitlines()[-1].split() == ["1", "4", "1h", "05m", "Evicted", "7"]


def test_both_forms_show_the_layout_and_those_of_earlier_rounds():
    rounds = [
        ended(1, "NodeLost", layout=Widths(data=16, context=1, expert=1)),
        ended(2, "Scaled", layout=Widths(data=2, context=4, expert=8)),
    ]
    job = watched(
        running(10).but(round=3, layout=Widths(data=2, context=8, expert=1), rounds=rounds)
    )
    lines = screen(job).splitlines()
    assert "fp16 · data 2, context 8" in " ".join(" ".join(lines).split())
    assert re.search(r"data 16 +NodeLost", lines[-2])
    assert re.search(r"data 2, context 4, expert 8 +Scaled", lines[-1])
    assert max(map(cell_len, lines)) == 80
    first, second, heading, *_ = news(None, job)
    assert first.startswith("round 1 ended")
    assert second.startswith("round 2 (data 2, context 4, expert 8) ended")
    assert heading.endswith("fp16, data 2, context 8")


def test_a_waiting_job_says_why_and_has_no_eta():
    assert "NoRoom: add nodes" in screen(watched(pending("NoRoom", "add nodes")))
    text = screen(troubled())
    assert "NoRoom: no node is free" in text
    assert "ETA" not in text


def test_a_round_says_what_it_does_before_its_first_step_and_shows_its_warning():
    current = CurrentRound(members=[], lead_address="", start_time=START, target_workers=2)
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


def both_forms(job, width=400):
    return screen(job, width), "\n".join(news(None, job))


def test_an_activity_and_a_log_stay_text():
    status = running(10).but(activity=HOSTILE, rounds=[ended(1, "Crashed", log=HOSTILE)])
    for text in both_forms(watched(status)):
        assert text.count("[bold red]loud[/] [/nothing] :smile:") == 2
        assert not {"\x1b", "\x07"} & set(text)


def test_the_heading_shows_an_activity_that_is_not_plain_training():
    def heading(status, activity):
        return screen(watched(status.but(activity=activity))).splitlines()[0]

    assert "research/llama  saving" in heading(running(10), "saving")
    assert heading(running(10), "training") == heading(running(10), None)
    assert "exporting" not in heading(finished(Phase.SUCCEEDED, "Completed"), "exporting")


def test_plain_lines_tell_each_activity_once_a_round():
    story = [(1, "training"), (1, "compiling"), *[(1, "saving"), (1, "training")] * 3]
    story += [(2, "idle"), (2, "saving"), (2, "exporting")]
    statuses = [running(10).but(round=number, activity=activity) for number, activity in story]
    jobs = [watched(*statuses[: count + 1]) for count in range(len(statuses))]
    assert [line for before, job in pairwise(jobs) for line in news(before, job)] == [
        "round 1 is compiling",
        "round 1 is saving",
        "research/llama: Running, round 2, 2 workers, pool h100, fp16",
        "round 2 is saving",
        "round 2 is exporting",
    ]


@pytest.mark.parametrize("holds", ["True", "False"])
def test_an_edit_is_shown_while_it_waits(holds):
    edit = condition("UpToDate", holds, "NextRound", "spec.image waits")
    for text in both_forms(watched(running(10).but(conditions=[edit]))):
        assert ("NextRound: spec.image waits" in text) == (holds == "False")


def test_a_failed_job_shows_its_log_and_how_to_retry_even_below_a_long_reason():
    rounds = [ended(1, "Crashed", log="s3://runs/logs/a.log"), ended(2, "PodDeleted")]
    failed = watched(finished(Phase.FAILED, "Crashed", "trace " * 300).but(rounds=rounds))
    for text in both_forms(failed, 60):
        assert "log of round 1: s3://runs/logs/a.log" in text
        assert "mptj retry llama -n research" in text
    assert "-n research --context 'my lab'" in screen(replace(failed, context="my lab"))
    for job in (replace(failed, deleted=True), watched(finished(Phase.SUCCEEDED, "Completed"))):
        assert "retry" not in "".join(both_forms(job))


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


def test_an_evaluation_is_told_once_and_with_its_own_step():
    before, first, second = (
        watched(running(step, loss=2, loss_scale=1, eta_seconds=0, **LEARNING, **fields))
        for step, fields in ((410, {}), (410, EVALUATED), (420, EVALUATED))
    )
    evaluation = "eval loss 2.5000 at step 400, best at step 200 (web 2.2500)"
    assert news(before, first) == [evaluation]
    assert news(first, second) == [
        "step 420/1000  loss 2.0000  lr 3.00e-04  grad norm 0.71  epoch 1.25  41,200 tokens/s"
    ]
    assert all(fact in screen(second) for fact in (evaluation, "3.00e-04", "0.71", "1.25"))


def test_the_evaluation_at_the_start_is_no_step_whose_loss_was_not_finite():
    start = Progress(step=0, total_steps=9, eval_step=0, eval_loss=2.5)
    job = watched(running(10).with_progress(start))
    for text in (screen(job), "\n".join(news(None, job))):
        assert ("eval loss 2.5000 at step 0" in text, "not finite" in text) == (True, False)


@pytest.mark.parametrize(("width", "height"), [(80, 24), (60, 16), (120, 40)])
def test_many_names_fit_the_terminal_and_stay_text(width, height):
    names = {HOSTILE: 1.0} | {f"{index:032}": 1.0 for index in range(31)}
    status = troubled().status
    progress = status.progress.but(**LEARNING, **EVALUATED | {"eval_losses": names})
    text = screen(watched(status.but(progress=progress)), width, height)
    assert len(text.splitlines()) < height
    assert max(map(cell_len, text.splitlines())) == width
    assert ("eval loss 2.5000 at step 400" in text, "\x1b" in text) == (True, False)


def test_a_checkpoint_that_a_round_only_finds_is_said_to_be_found():
    def at(step, seconds):
        saved = Saved(step=step, time=START.timestamp() + seconds)
        return watched(running(10).but(start_time=START).with_checkpoint(saved))

    assert news(watched(running(10)), at(4, -60)) == ["found the checkpoint at step 4"]
    assert news(at(4, -60), at(6, 10)) == ["checkpoint at step 6"]
    assert news(at(8, 20), at(6, 10)) == ["found the checkpoint at step 6"]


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


def test_a_script_shows_only_what_it_has_reported():
    status = running(1).with_progress(Progress(step=1234, total_steps=0, of_script=True))
    job = watched(status)
    assert "step 1234" in news(None, job)
    text = screen(job)
    assert "step 1,234" in text
    assert [word for word in ("not finite", "100%", "snapshot", "lr ") if word in text] == []


@pytest.mark.parametrize(
    ("workers", "said"),
    [(0, "asks for 2 workers"), (1, "1 of 2 workers"), (3, "3 workers, scaling to 2")],
)
def test_a_round_of_another_size_than_the_job_asks_for(workers, said):
    for text in both_forms(watched(running(10).but(workers=workers))):
        assert said in text


@pytest.mark.parametrize(
    ("figures", "skipped"),
    [
        ({}, False),
        ({"grad_norm": None}, True),
        ({"loss": None}, True),
        ({"grad_norm": None, "of_script": True}, False),
        ({"grad_norm": None, "loss": None, "tokens_per_second": 0}, False),  # Only evaluated.
    ],
)
def test_a_plain_line_says_that_its_step_was_skipped(figures, skipped):
    usual = Progress(step=20, total_steps=99, loss=2, grad_norm=1, tokens_per_second=9)
    lines = news(None, watched(running(10).with_progress(usual.but(**figures))))
    (line,) = (line for line in lines if line.startswith("step 20/99"))
    assert ("skipped" in line) == skipped
