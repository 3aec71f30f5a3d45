"""Scripts that know nothing of mptj."""

import fcntl
import json
from pathlib import Path

import pytest

from mptj_api.spec import ScriptSpec
from mptj_trainer.agent.round.launcher import Launcher
from tests.trainer import plants
from tests.trainer.harness import attempt, train
from tests.trainer.script.running import play, script_spec, until

TELL = """
    import atexit, json, multiprocessing, pickle, beside
    def square(x):
        return x * x
    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            told = [sys.argv[1:], pool.map(square, [3]), beside.VALUE, "torch" in sys.modules]
        told += [os.environ[name] for name in ("WORLD_SIZE", "MPTJ_PRECISION", "MPTJ_ROUND")]
        tell = lambda: pickle.dumps(square) and (OUT / f"{RANK}.json").write_text(json.dumps(told))
        atexit.register(tell)
"""
ARGUMENTS = ["--nnodes=9", "a b", "$(touch x); `id` > *", "", "-m", "語"]


@pytest.mark.parametrize("as_module", [False, True])
def test_it_runs_as_python_would_run_it_and_its_arguments_stay_text(tmp_path, as_module):
    spec, planted = script_spec(tmp_path, TELL, ARGUMENTS, precision={"mode": "fp16"}), []
    (tmp_path / "beside.py").write_text("VALUE = 7")
    if as_module:
        spec = spec.but(script=ScriptSpec(module="train", args=ARGUMENTS))
        planted = [plants.environment({"PYTHONPATH": str(tmp_path)})]
    train(spec, *planted, ranks=2)
    for rank in range(2):
        told = json.loads((tmp_path / f"out/{rank}.json").read_text())
        assert told == [ARGUMENTS, [9], 7, False, "2", "fp16", "1"]


THREADS_AFTER_ALL_EXIT_HANDLERS = """
import atexit, os, pathlib
def tell():
    names = [each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")]
    pathlib.Path(os.environ["MPTJ_OUTPUT"], os.environ["RANK"]).write_text("".join(names))
atexit.register(tell)
"""
WITH_TRAINER = """
    import torch
    from transformers import Trainer, TrainingArguments
    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}
    arguments = TrainingArguments(OUT / "run", use_cpu=True, max_steps=1)
    Trainer(Model(2, 2), arguments, train_dataset=[{"x": torch.ones(2)}] * 16).train()
    assert torch.distributed.get_backend() == "gloo"
"""
WITH_NO_BACKEND_NAMED = "import torch.distributed as dist; dist.init_process_group()"


@pytest.mark.parametrize("text", [WITH_TRAINER, WITH_NO_BACKEND_NAMED], ids=["trainer", "plain"])
def test_gloos_threads_end_before_python_shuts_down_where_they_could_abort_it(tmp_path, text):
    (tmp_path / "sitecustomize.py").write_text(THREADS_AFTER_ALL_EXIT_HANDLERS)
    train(script_spec(tmp_path, text), plants.environment({"PYTHONPATH": str(tmp_path)}), ranks=2)
    threads = (tmp_path / "out/1").read_text()
    assert "python" in threads
    assert "gloo" not in threads


def test_a_crash_starts_a_new_round_and_the_first_real_traceback_is_told(tmp_path):
    text = """
        import torch, torch.distributed as dist
        def explode():
            raise ValueError("bad sample of " + os.environ["HF_TOKEN"])
        dist.init_process_group("gloo")
        if (RANK, ROUND) == (1, 1):
            import atexit; atexit.register(time.sleep, 3600)
            dist.destroy_process_group()
            explode()
        dist.all_reduce(total := torch.ones(1))
        (OUT / f"sum-{RANK}").write_text(str(total.item()))
    """
    run = attempt(
        script_spec(tmp_path, text), plants.environment({"HF_TOKEN": "hf_secret123"}), ranks=2
    )
    (line,) = run.lines
    assert line.startswith("Crashed: Rank 1: ValueError: bad sample of *** (at ")
    assert "train.py:11 in explode; from " in line
    assert (run.decision.verdict, (tmp_path / "out/sum-1").read_text()) == ("succeed", "2.0")
    (log,) = (tmp_path / "out/logs").iterdir()
    assert 'raise ValueError("bad sample' in log.read_text()
    assert "hf_secret123" not in log.read_text().partition("== The ranks' stderr")[0]


@pytest.mark.parametrize(
    ("text", "reason", "message"),
    [
        ("sys.exit(3)", "Crashed", "Rank 0 exited with code 3."),
        ("os.kill(os.getpid(), 9)", "Crashed", "Rank 0 was killed by SIGKILL."),
        ("sys.exit('no data')", "Crashed", "Rank 0: SystemExit: no data"),
        ("try: 1 / 0\nexcept Exception: sys.exit(1)", "Crashed", "Rank 0: ZeroDivisionError"),
        ("import absent", "Crashed", "No module named 'absent'"),
        ("raise RuntimeError('CUDA out of memory.')", "OutOfMemory", "CUDA out of memory"),
    ],
)
def test_failures_are_counted_and_no_remedy_is_tried(tmp_path, text, reason, message):
    run = attempt(script_spec(tmp_path, text, recovery={"maxFailures": 1}))
    assert (run.decision.verdict, run.job.status.round, run.ending.reason) == ("fail", 2, reason)
    assert message in run.ending.message
    assert "Gave up after 2 failures" in run.decision.response


ABORT = """
    print("terminate called after throwing what(): {}", file=sys.stderr)
    signal.raise_signal(signal.{})
"""


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("raise RuntimeError('CUDA error: uncorrectable ECC error')", "GpuFault"),
        ("raise RuntimeError('x' * 600 + ' CUDA error: initialization error')", "Crashed"),
        (ABORT.format("uncorrectable ECC error", "SIGSEGV"), "GpuFault"),
    ],
)
def test_a_node_is_blamed_only_for_what_code_cannot_cause(tmp_path, text, reason):
    """`tests/unit/trainer/agent/test_verdict.py` has more cases."""
    spec = script_spec(tmp_path, text, recovery={"maxFailures": 0})
    assert attempt(spec, device="cuda").ending.reason == reason


def test_an_error_of_storage_in_reading_it_is_retried(tmp_path):
    spec = script_spec(tmp_path, "", recovery={"maxFailures": 1})
    run = attempt(spec.but(script=ScriptSpec(path="/proc/self/mem")))
    assert (run.job.status.round, "Input/output error" in run.ending.message) == (2, True)


def test_a_worker_that_is_stopped_before_its_script_starts_has_its_peers_ended(tmp_path):
    async def direct(workers):
        for worker in workers:
            worker.stop()

    endings = [report.ending for report in play(script_spec(tmp_path, ""), direct)]
    assert [(each.reason, each.echo) for each in endings] == [("Aborted", True)] * 2


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ({"path": "/absent.py"}, "/absent.py"),
        ({"module": "a.b"}, "No module named 'a'"),
        (None, "Syntax"),
    ],
)
def test_a_script_that_cannot_run_fails_at_once(tmp_path, script, named):
    spec = script_spec(tmp_path, "def (")
    run = attempt(spec.but(script=ScriptSpec(**script)) if script else spec)
    assert (run.job.status.round, run.ending.reason) == (1, "BadInput")
    assert named in run.ending.message


def test_no_worker_is_finished_until_all_are(tmp_path):
    text = """
        if RANK == 0:
            (OUT / "pid").write_text(str(os.getpid()))
            (OUT / "done").touch()
            sys.exit(0)
        wait_for("done")
        while Path("/proc", (OUT / "pid").read_text()).exists():
            time.sleep(0.01)
        sys.exit(1)
    """

    async def direct(workers):
        await until(lambda: workers[1].report.ending)
        workers[0].abort()

    reports = play(script_spec(tmp_path, text), direct)
    assert [report.ending.reason for report in reports] == ["Aborted", "Crashed"]


def test_a_stop_is_a_signal_and_a_rank_may_save_long_after_its_peers_have_died(tmp_path):
    text = """
        def save(*_):
            with (OUT / "signals").open("a") as file:
                file.write("x")
            wait_for("go on")
            (OUT / "saved").touch()
            sys.exit(0)
        if RANK == 2:
            signal.signal(signal.SIGTERM, save)
        if RANK == 3:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
        (OUT / f"pid-{RANK}").write_text(str(os.getpid()))
        (OUT / f"up-{RANK}").touch()
        time.sleep(3600)
    """
    out = tmp_path / "out"

    def is_gone(rank):
        return not Path("/proc", (out / f"pid-{rank}").read_text()).exists()

    async def direct(workers):
        await until(lambda: len([*out.glob("up-*")]) == 4)
        await until(lambda: workers[0].report.activity == "running")
        workers[0].stop()  # As in an eviction, of which the other is yet to hear.
        await until(lambda: all(map(is_gone, (0, 1, 3))) and (out / "signals").exists())
        assert all(worker.busy for worker in workers)
        (out / "go on").touch()

    reports = play(script_spec(tmp_path, text), direct, ranks=2)
    assert [report.ending.reason for report in reports] == ["Stopped"] * 2
    assert ((out / "saved").exists(), (out / "signals").read_text()) == (True, "x")
    failed = "The script failed as it stopped. Rank 3 exited with code 5."
    assert [report.warning for report in reports] == [None, failed]


def test_an_abort_leaves_no_process_behind(tmp_path):
    text = """
        import subprocess
        child = subprocess.Popen(["sleep", "3600"])
        (OUT / "pids").write_text(f"{os.getpid()} {child.pid}")
        (OUT / "up").touch()
        os.kill(os.getpid(), signal.SIGSTOP)
    """

    def is_gone(pid):
        try:
            return ") Z " in Path("/proc", pid, "stat").read_text()
        except OSError:
            return True

    async def direct(workers):
        await until((tmp_path / "out/up").exists)
        workers[0].abort()
        await until(lambda: all(map(is_gone, (tmp_path / "out/pids").read_text().split())))

    assert play(script_spec(tmp_path, text), direct, workers=1)[0].ending.reason == "Aborted"


def test_a_round_is_not_over_while_the_scripts_process_is_there(tmp_path, monkeypatch):
    """This one has left its group and is spared, so it stands in for one that won't die."""
    text = """
        os.setsid()
        (OUT / "up").touch()
        wait_for("go")
    """
    monkeypatch.setattr("mptj_trainer.agent.round.launcher.REAP_SECONDS", 0.5)
    monkeypatch.setattr("mptj_trainer.ranks.strays.kill", lambda _: set())

    async def direct(workers):
        await until((tmp_path / "out/up").exists)
        workers[0].abort()
        await workers[0].wait()
        (tmp_path / "out/go").touch()

    assert play(script_spec(tmp_path, text), direct, workers=1)[0].ending.reason == "GpuFault"


def test_no_watchdog_acts_on_it(tmp_path):
    run = train(script_spec(tmp_path, "time.sleep(2)", recovery={"stallTimeoutSeconds": 1}))
    assert (run.heard("activity")[0], run.job.sample().goodput) == ("running", None)


@pytest.mark.parametrize("first_end", ["os._exit(9)", "os.kill(os.getppid(), 9); time.sleep(60)"])
def test_a_child_in_a_session_of_its_own_does_not_outlive_its_round(tmp_path, first_end):
    text = f"""
        import fcntl, subprocess
        lock = open(OUT / "gpu", "w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        daemon = ["sh", "-c", "sleep 100 &"]
        subprocess.run(daemon, start_new_session=True, pass_fds=[lock.fileno()])
        if ROUND == 1:
            {first_end}
    """
    run = attempt(script_spec(tmp_path, text))
    assert (run.decision.verdict, run.job.status.round) == ("succeed", 2)
    with (tmp_path / "out/gpu").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_such_a_child_ends_if_the_launcher_is_gone_before_the_agent_looks(tmp_path, monkeypatch):
    text = """
        import fcntl, subprocess
        lock = open(OUT / "gpu", "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.Popen(["sleep", "100"], start_new_session=True, pass_fds=[lock.fileno()])
        lock.close()
        os.kill(os.getppid(), 9)
    """
    reap = Launcher.reap

    async def reap_late(launcher, *args):
        await until(lambda: launcher.is_gone)
        return await reap(launcher, *args)

    monkeypatch.setattr(Launcher, "reap", reap_late)
    (report,) = play(script_spec(tmp_path, text), lambda workers: workers[0].wait(), workers=1)
    assert report.ending.reason == "Crashed"
    with (tmp_path / "out/gpu").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
