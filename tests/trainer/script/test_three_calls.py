"""`mptj.report`, `should_stop` and `saved`, from real ranks."""

import subprocess
import sys

import pytest

from tests.trainer.agent.timeouts import lower_while
from tests.trainer.harness import attempt, train
from tests.trainer.model.test_precision import metric
from tests.trainer.script.running import play, script_spec, until


def test_outside_a_job_they_do_nothing_and_import_nothing_heavy():
    code = """if True:
        import sys
        before = set(sys.modules)
        import mptj
        added = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(mptj.report(object(), loss=object()), mptj.should_stop(), mptj.saved(1))
        print(added - sys.stdlib_module_names)
    """
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert said.stdout == "None False None\n{'mptj'}\n"


def test_reports_reach_status_and_metrics_and_bad_ones_end_nothing(tmp_path):
    text = """
        import mptj
        mptj.report(-1)
        mptj.report(1, loss=float("nan"), tokens=100, loss_scale=512, total_steps=30)
        if (child := os.fork()) == 0:
            mptj.report(999)
            os._exit(mptj.should_stop())
        assert os.waitpid(child, 0)[1] == 0
        for step in (10, 20, 30):
            time.sleep(0.05)
            mptj.report(step, loss=1 / step, loss_scale=0)
    """
    run = train(script_spec(tmp_path, text))
    progress = run.job.status.progress
    assert (progress.step, progress.total_steps, progress.learning_rate) == (30, 30, None)
    assert metric(run, "mptj_loss") == pytest.approx(1 / 30)
    assert (metric(run, "mptj_loss_scale"), metric(run, "mptj_tokens_total")) == (512, 3000)
    assert progress.tokens_per_second > 0
    assert run.heard("step") == [1, 10, 20, 30]
    assert "Ignoring the step of mptj.report: " in run.heard("warning")[0]


def test_failures_count_from_the_last_new_checkpoint(tmp_path):
    text = """
        import mptj
        saved = min(ROUND, 3) * 10
        mptj.saved(saved)
        mptj.report(saved + 2)
        sys.exit(1)
    """
    run = attempt(script_spec(tmp_path, text, recovery={"maxFailures": 1}))
    assert (run.decision.verdict, run.job.status.round) == ("fail", 4)
    assert (run.job.status.last_checkpoint.step, run.job.status.totals.steps_redone) == (30, 8)


def test_a_script_that_has_reported_is_found_hung_though_only_one_rank_reports(
    tmp_path, monkeypatch
):
    text = """
        import mptj
        if RANK == 0:
            mptj.report(1)
        if ROUND == 1:
            (OUT / "hung").touch()
            time.sleep(3600)
    """
    lower_while(monkeypatch, tmp_path / "out/hung", stall_timeout_seconds=1)
    run = attempt(script_spec(tmp_path, text), ranks=2)
    assert run.decision.verdict == "succeed"
    assert run.lines[0].startswith("Stalled: No work was done for 1 s while training")


def test_all_ranks_stop_at_one_call_though_one_worker_is_told_and_none_waits(tmp_path):
    """Rank 3 is 50 calls behind when the stop comes."""
    text = """
        import itertools, mptj
        (OUT / f"up-{RANK}").touch()
        wait_for("up-0", "up-1", "up-2", "up-3")
        for step in itertools.count(1):
            if mptj.should_stop():
                break
            if (RANK, step) == (3, 1):
                wait_for("stopped-0")
            if (RANK, step) == (0, 50):
                (OUT / "far").touch()
            time.sleep(0.002)
        (OUT / f"stopped-{RANK}").write_text(str(step))
    """

    async def direct(workers):
        await until((tmp_path / "out/far").exists)
        await until(lambda: workers[1].report.activity == "running")
        workers[1].stop()

    reports = play(script_spec(tmp_path, text), direct, ranks=2)
    assert [report.ending.reason for report in reports] == ["Stopped"] * 2
    steps = [int(path.read_text()) for path in tmp_path.glob("out/stopped-*")]
    assert steps == [steps[0]] * 4
    assert steps[0] > 50


def test_the_leads_crash_is_no_word_to_stop(tmp_path):
    text = """
        import mptj
        mptj.should_stop()
        (OUT / f"up-{RANK}").touch()
        wait_for("up-0", "up-1")
        assert RANK
        wait_for("lead is gone")
        (OUT / "answered").write_text(str(mptj.should_stop()))
    """

    async def direct(workers):
        await until(lambda: workers[0].report.ending)
        (tmp_path / "out/lead is gone").touch()

    endings = [report.ending for report in play(script_spec(tmp_path, text), direct)]
    assert [(each.reason, each.echo) for each in endings] == [("Crashed", False), ("Crashed", True)]
    assert not (tmp_path / "out/answered").exists()


def test_a_stop_after_its_last_question_lets_it_finish(tmp_path):
    text = """
        import mptj
        mptj.should_stop()
        (OUT / "asked").touch()
        wait_for("told")
        time.sleep(0.2)
    """

    async def direct(workers):
        await until((tmp_path / "out/asked").exists)
        workers[0].stop()
        (tmp_path / "out/told").touch()

    assert play(script_spec(tmp_path, text), direct, workers=1)[0].ending.reason == "Completed"
