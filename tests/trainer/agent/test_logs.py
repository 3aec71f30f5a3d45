"""The logs that failed rounds leave in the output folder."""

import asyncio
import os
import shutil
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from mptj_api.protocol.down import Assignment, Roster
from mptj_api.protocol.figures import Saved
from mptj_api.protocol.up import Ending, Position, log_name
from mptj_operator.planning.round import decisions
from mptj_trainer.agent.logs import log_writer, round_log
from mptj_trainer.agent.logs.log_writer import LogWriter
from mptj_trainer.output.fence import Fence
from mptj_trainer.ranks.channel import RankEvent
from mptj_trainer.ranks.faults import CollectiveFailedError
from mptj_trainer.stores.folders import Folder
from tests.trainer import plants
from tests.trainer.agent.timeouts import faults_touch, lower_while, pause_in, stall_timeout_at_fault
from tests.trainer.harness import attempt, play_round, train
from tests.trainer.snapshots.crew import Crew

JOB = "0123456789abcdef"
SECRET = "hf_not_a_real_token"
ONCE = {"maxFailures": 0, "snapshots": False}


def logs(spec):
    folder = Folder.at(spec.output.uri) / "logs"
    return {f"logs/{name}": folder.read(name).decode() for name in folder.names()}


@plants.plant
def noisy(text):
    def wrapper(original, loop, number, share):
        print(text, file=sys.stderr, flush=True)
        return original(loop, number, share)

    plants.around(plants.STEP, wrapper)


@plants.plant
def network_fails():
    def wrapper(*_):
        with Path(os.environ.get("NCCL_DEBUG_FILE", os.devnull)).open("w") as file:  # As NCCL does.
            file.write("NCCL WARN NET/IB: Got completion with error 12\n")
        raise CollectiveFailedError("A planted collective failed.")

    plants.around(plants.STEP, wrapper)


def assignment(spec):
    return Assignment.of(spec, name="a", namespace="b", uid=JOB, device="cpu")


def claimed_log(spec, place):
    roster = Roster(round=1, size=1000, rank=place, lead_address="127.0.0.1", lead_port=1)
    log = round_log.RoundLog(assignment(spec), roster)
    log.hear(RankEvent(rank=0, claimed=True))
    return log


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("raise", ["== Traceback of rank 1", "in _act", "planted crash with ***"]),
        ("SIGKILL", ["Crashed: Rank 1 was killed by SIGKILL."]),
    ],
)
def test_past_the_first_workers_only_one_that_failed_logs(new_spec, monkeypatch, action, words):
    monkeypatch.setattr(round_log, "_WORKERS_THAT_LOG_AN_ECHO", 0)
    monkeypatch.setenv("HF_TOKEN", SECRET)
    spec = new_spec()
    planted = plants.environment({"HF_TOKEN": SECRET}), noisy(f"{'x' * 30_000} said {SECRET}")
    fault = plants.fault_at(4, action, on_rank=1)
    reports = play_round(spec, *planted, fault, workers=2, job=JOB, number=3)
    assert [report.ending.logged for report in reports] == [None, True]
    ((name, text),) = logs(spec).items()
    assert name == log_name(JOB, 3, 1)
    assert [each for each in (*words, "said ***", "step 2/8") if each not in text] == []
    assert SECRET not in text
    assert len(text) < 50_000


def test_the_first_workers_log_where_their_ranks_were_in_a_stall(new_spec, monkeypatch, tmp_path):
    monkeypatch.setattr(round_log, "_WORKERS_THAT_LOG_AN_ECHO", 1)
    spec, impatience = new_spec(), stall_timeout_at_fault(monkeypatch, tmp_path, 3)
    hangs = [plants.fault_at(2, "hang", on_rank=rank) for rank in range(2)]
    endings = [report.ending for report in play_round(spec, impatience, *hangs, workers=2)]
    assert [(e.reason, e.echo, e.logged) for e in endings] == [
        ("Stalled", True, True),
        ("Stalled", True, None),
    ]
    (text,) = logs(spec).values()
    assert "in _act" in text.partition("== Stack of rank 0")[2]


def test_a_job_that_fails_by_echoes_alone_has_a_log_with_nccls_words(new_spec):
    spec = new_spec(recovery=ONCE)
    run = attempt(spec, network_fails())
    assert (run.decision.verdict, run.ending.echo, run.ending.logged) == ("fail", True, True)
    traceback, _, stderr = logs(spec)[run.job.log].partition("== The ranks' stderr")
    assert "CollectiveFailedError" in traceback.partition("== Traceback of rank 0")[2]
    assert "NCCL WARN NET/IB" in stderr


def test_a_job_may_choose_nccls_file(new_spec, tmp_path):
    chosen = plants.environment({"NCCL_DEBUG_FILE": str(tmp_path / "nccl")})
    play_round(new_spec(), chosen, network_fails())
    assert "NCCL WARN" in (tmp_path / "nccl").read_text()


def test_a_late_worker_logs_the_rank_that_lags_behind_its_others(new_spec, monkeypatch, tmp_path):
    monkeypatch.setattr(round_log, "_WORKERS_THAT_LOG_AN_ECHO", 0)
    spec, impatience = new_spec(), stall_timeout_at_fault(monkeypatch, tmp_path, 4)
    reports = play_round(
        spec, impatience, plants.fault_at(2, "hang", on_rank=3), workers=2, ranks=2, job=JOB
    )
    assert (reports[1].ending.echo, reports[1].ending.logged) == (True, True)
    first = logs(spec)[log_name(JOB, 1, 1)].split("\n== ")[1]
    assert first.startswith("Stack of rank 3\n")
    assert "in _act" in first


@pytest.mark.parametrize(
    ("place", "reason", "signs", "due"),
    [
        (0, "Crashed", "", True),
        (6, "Stalled", "paused", True),
        (6, "Aborted", "paused", True),
        (0, "Aborted", "NCCL WARN", False),
        (600, "Crashed", "", False),
        (600, "Crashed", "NCCL WARN", True),
        (600, "Stalled", "paused", False),
        (600, "Aborted", "paused, NCCL WARN", False),
        (600, "Aborted", "paused, lags", True),
    ],
)
def test_which_workers_of_a_thousand_log_an_echo(new_spec, place, reason, signs, due):
    position = Position(rank=0) if "paused" in signs else None
    ending = Ending(round=1, reason=reason, time=1, echo=True, position=position)
    log = claimed_log(new_spec(), place)
    assert log.is_due(ending, signs, one_rank_lags="lags" in signs) is due


def test_echoes_neither_replace_nor_crowd_out_the_real_error(new_spec):
    log, ending = claimed_log(new_spec(), 0), Ending(round=1, reason="Crashed", time=1)
    echoes = [
        RankEvent(rank=rank, ending=ending.but(echo=True), traceback=f"echo {rank}")
        for rank in range(8)
    ]
    for event in (*echoes, RankEvent(rank=7, ending=ending, traceback="real"), echoes[7]):
        log.hear(event)
    assert log.text(ending, "").endswith("== Traceback of rank 7\nreal\n")


def test_a_rank_is_asked_for_its_stack_once_early_in_each_pause(new_spec, monkeypatch, tmp_path):
    def end_the_first_pause(event):
        if event.traceback and "in _act" not in event.traceback:
            marker.unlink(missing_ok=True)

    lower_while(monkeypatch, marker := tmp_path / "paused", stall_timeout_seconds=4)
    pauses = pause_in(plants.STEP, marker, 60, on_rank=0), plants.fault_at(3, "hang")
    run = attempt(new_spec(recovery=ONCE), faults_touch(marker), *pauses, hear=end_the_first_pause)
    assert ["in _act" in stack for stack in run.heard("traceback")].count(True) == 1
    assert len(run.heard("traceback")) > 1


def test_a_job_that_fails_has_its_log_in_a_bucket(new_spec, s3):
    spec = new_spec(output={"uri": "s3://runs/logged"}, recovery=ONCE)
    run = attempt(spec, s3, plants.fault_at(2, "raise"))
    assert "planted crash" in logs(spec)[run.job.log]


def test_a_job_that_only_left_a_log_may_be_mended_in_the_same_folder(new_spec):
    spec = new_spec(training={"steps": 1})
    broken = spec.but(model=spec.model.but(config={"num_hiden_layers": 2}))
    run = attempt(broken)
    assert (run.ending.reason, run.ending.logged) == ("BadInput", True)
    assert "num_hiden_layers" in logs(spec)[run.job.log]
    train(spec)

    refused = attempt(broken)
    assert (refused.ending.logged, refused.job.log, len(logs(spec))) == (None, None, 1)


def test_no_folder_is_made_for_a_log(new_spec):
    spec = new_spec(data={"train": [{"uri": "/absent"}]})
    assert attempt(spec).ending.logged is None
    assert not Path(spec.output.uri).exists()


def test_a_round_that_was_taken_over_leaves_no_log(new_spec):
    spec = new_spec()
    (report,) = play_round(spec, plants.later_round_begins_at(2))
    assert (report.ending.reason, report.ending.logged, logs(spec)) == ("BadInput", None, {})


def test_a_job_that_has_trained_logs_a_fault_that_comes_before_its_claim(new_spec):
    spec = new_spec()
    play_round(spec, plants.stop_after(1), job=JOB)
    fault = plants.fault_in("mptj_trainer.ranks.world:claim_device", "raise")
    play_round(spec, fault, job=JOB, number=2, last_checkpoint=Saved(step=0, time=0))
    assert "planted crash" in logs(spec)[log_name(JOB, 2, 0)]


def test_a_write_that_hangs_holds_up_no_round_and_no_exit(new_spec, monkeypatch):
    mounted = threading.Event()
    monkeypatch.setattr(LogWriter, "_check", lambda _: mounted.wait())
    monkeypatch.setattr(log_writer, "FINISH_SECONDS", 0.1)
    monkeypatch.setattr(log_writer, "_AT_ONCE", 1)
    with closing(Crew(new_spec(), plants.fault_at(1, "raise"))) as crew:
        (worker,) = crew.hire(1)
        assert [crew.play([worker]).ending.logged for _ in range(2)] == [True, None]
        crew.wait_for(worker.leave())
        assert logs(crew.spec) == {}

        monkeypatch.setattr(log_writer, "FINISH_SECONDS", 60)
        mounted.set()
        crew.wait_for(worker.leave())
        assert len(logs(crew.spec)) == 1


def write(spec, name):
    writer = LogWriter(JOB, spec.output.uri, has_fences=True)
    writer.begin(name, "text")
    asyncio.run(writer.finish())


@pytest.mark.parametrize("state", ["missing", "unmounted", "another job's"])
def test_a_folder_that_is_no_longer_the_jobs_is_left_alone(new_spec, monkeypatch, state):
    monkeypatch.setattr(log_writer, "_PAUSE_SECONDS", 0)
    spec = new_spec()
    output = Path(spec.output.uri)
    Fence.put_up(Folder.at(spec.output.uri), "another job", 1)
    if state != "another job's":
        shutil.rmtree(output / "fences" if state == "unmounted" else output)
    write(spec, log_name(JOB, 1, 0))
    assert (output.exists(), (output / "logs").exists()) == (state != "missing", False)


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_all_logs_of_the_newest_rounds_are_kept(new_spec, monkeypatch, request, store):
    assert log_writer.KEPT_ROUNDS >= decisions.ROUNDS_KEPT
    monkeypatch.setattr(log_writer, "KEPT_ROUNDS", 2)
    spec = new_spec()
    if store == "s3":
        request.getfixturevalue("s3")
        spec = new_spec(output={"uri": "s3://runs/crash-loop"})
    output = Folder.at(spec.output.uri)
    Fence.put_up(output, JOB, 1)
    output.write("logs/notes.txt", b"")
    output.write(earlier := log_name("ffffffff", 9, 0), b"")
    if output.local_path:
        os.utime(output.local_path / earlier, (1, 1))
    for number in (1, 2, 3):
        write(spec, log_name(JOB, number, 0))
    assert [*logs(spec)] == [log_name(JOB, 2, 0), log_name(JOB, 3, 0), "logs/notes.txt"]
    for name in (latest := [log_name(JOB, n, worker) for n in (4, 5) for worker in range(3)]):
        write(spec, name)
    assert [*logs(spec)] == [*latest, "logs/notes.txt"]
