"""`mptj run` as a process: signals, exit codes, output and metrics."""

import os
import pty
import random
import resource
import signal
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mptj_api.spec import JobSpec
from mptj_cli.run import stopping
from tests.cli.command import start, write_job
from tests.cluster.machine import loopback
from tests.cluster.machine.daemon import free_ports
from tests.cluster.machine.waiting import wait_for
from tests.trainer.harness import checkpoint_steps, column, curve, history, spec_fields, train
from tests.trainer.script.running import script_spec

STEPS = 120


def long_job(folder, **changes):
    changes = {"training": {"steps": STEPS}, "output": {"checkpointEverySteps": 3}} | changes
    fields = spec_fields(folder / "out", folder / "cache", pools=["cpu"], **changes)
    return write_job(folder / "job.yaml", fields), JobSpec.model_validate(fields)


def descendants(pid):
    children = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            children += map(int, path.read_text().split())
    return [each for child in children for each in (child, *descendants(child))]


def runs(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def read_until(process, words):
    for line in process.stdout:
        if words in line:
            return
    pytest.fail(f"mptj ended with {process.wait()} before it said {words!r}")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    _, spec = long_job(tmp_path_factory.mktemp("undisturbed"))
    train(spec, ranks=2)
    return spec


def kill_during(job, spec, step, ranks, *, mid_checkpoint):
    """SIGKILL to the command alone: what it started must end by itself."""
    checkpoints = Path(spec.output.uri, "checkpoints")

    def is_saving():
        return any(not (each / "manifest.json").exists() for each in checkpoints.iterdir())

    with start("run", job, "--ranks", ranks) as process:
        read_until(process, f"step {step}/")
        family = descendants(process.pid)
        if mid_checkpoint:
            wait_for("a checkpoint to be half written", is_saving, interval=0)
        process.kill()
    assert len(family) > ranks
    wait_for("the ranks to end with their agent", lambda: not any(map(runs, family)))


def ctrl_c_that_ends_the_reader(process):
    process.stdout.close()
    os.killpg(process.pid, signal.SIGINT)


def interrupt_after(job, spec, step):
    """With no periodic checkpoint, so that only the stop can save the last step."""
    options = "--ranks", 2, "--set", f"output.checkpointEverySteps={STEPS}"
    with start("run", job, *options, start_new_session=True) as process:
        read_until(process, f"step {step}/")
        ctrl_c_that_ends_the_reader(process)
    assert (process.returncode, checkpoint_steps(spec)[-1]) == (130, len(history(spec)))


def test_killed_or_interrupted_it_goes_on_to_the_same_history(mptj_here, tmp_path, undisturbed):
    job, spec = long_job(tmp_path)
    draw = random.Random(0)
    kill_during(job, spec, draw.randint(5, 20), ranks=2, mid_checkpoint=False)
    kill_during(job, spec, len(history(spec)) + draw.randint(4, 15), ranks=2, mid_checkpoint=True)
    interrupt_after(job, spec, len(history(spec)) + draw.randint(4, 15))
    so_far = curve(spec)
    assert so_far == curve(undisturbed)[: len(so_far)]

    finished = mptj_here("run", job, "--ranks", 1)
    assert finished.returncode == 0, finished.stderr
    assert "Resuming after step" in finished.stdout
    assert "\x1b" not in finished.stdout
    assert column(spec, "step") == list(range(1, STEPS + 1))
    assert column(spec, "loss") == pytest.approx(column(undisturbed, "loss"), abs=1e-3)
    assert set(column(spec, "world_size")) == {1, 2}


def test_sigterm_saves_the_last_step_and_metrics_are_served_meanwhile(tmp_path):
    job, spec = long_job(tmp_path, training={"steps": 10**6}, output={})
    (port,) = free_ports(1)
    few_files = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, 1000))
    options = {"preexec_fn": few_files, "start_new_session": True}
    with start("run", job, "--ranks", 2, "--metrics-port", port, **options) as process:
        read_until(process, "step 3/")
        limits = {resource.prlimit(pid, resource.RLIMIT_NOFILE) for pid in descendants(process.pid)}
        text = loopback.get(f"http://127.0.0.1:{port}/metrics")
        process.terminate()
        os.killpg(process.pid, signal.SIGTERM)  # As `timeout` does next.
        said = process.stdout.read()
    assert process.returncode == 143
    assert limits == {(1000, 1000)}
    assert checkpoint_steps(spec) == [len(history(spec))]
    assert f"Stopped at step {len(history(spec))}" in said
    families = text_string_to_metric_families(text if isinstance(text, str) else text.decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert values["mptj_loss"] in column(spec, "loss")
    assert values["mptj_tokens_per_second"] in column(spec, "tokens_per_second")
    assert values["mptj_loss_scale"] == 1
    assert "mptj_mfu_ratio" not in values
    assert [name for name in values if "gpu_seconds" in name] == []


def test_a_terminal_gets_a_bar_and_ctrl_c_saves(tmp_path):
    job, spec = long_job(tmp_path, training={"steps": 10**6}, output={})
    screen, terminal = pty.openpty()
    shown = b""
    options = {"stdout": terminal, "stderr": terminal, "stdin": subprocess.DEVNULL}
    with start("run", job, start_new_session=True, **options) as process:
        os.close(terminal)
        while b"tokens/s" not in shown:
            shown += os.read(screen, 4096)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does: to the whole group.
        with suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert process.returncode == 130
    assert "━".encode() in shown
    assert b"Traceback" not in shown
    assert checkpoint_steps(spec) == [len(history(spec))]


def test_a_missing_data_file_is_exit_2_with_its_path(mptj_here, tmp_path):
    job, _ = long_job(tmp_path, data={"train": [{"uri": "pvc://corpus/absent.txt"}]})
    assert "--claim corpus=FOLDER" in mptj_here("run", job).stderr
    result = mptj_here("run", job, "--claim", f"corpus={tmp_path}")
    assert result.returncode == 2
    assert str(tmp_path / "absent.txt") in result.stderr
    assert "Traceback" not in result.stderr


def test_divergence_is_exit_1_with_what_to_set(mptj_here, tmp_path):
    scale = {"dynamic": False, "initial": 2**50}
    job, _ = long_job(tmp_path, precision={"mode": "fp16", "lossScale": scale})
    result = mptj_here("run", job)
    assert result.returncode == 1
    assert "precision.fallback" in result.stderr
    log = Path(result.stderr.partition("The round's log is ")[2].strip())
    assert "DivergedError" in log.read_text()


@pytest.mark.parametrize(
    ("second", "seconds_later", "stops"),
    [(signal.SIGTERM, 0.5, 1), (signal.SIGTERM, 2, 2), (signal.SIGHUP, 2, 1)],
)
def test_a_second_signal_insists_only_if_it_comes_later(monkeypatch, second, seconds_later, stops):
    clock, asked = iter([0, seconds_later]), []
    monkeypatch.setattr(stopping, "time", SimpleNamespace(monotonic=clock.__next__))
    signals = stopping.StopSignals(say=lambda _: None, stop=lambda: asked.append(True))
    for number in (signal.SIGTERM, second):
        signals._hear(number)
    assert (len(asked), signals.first) == (stops, signal.SIGTERM)


def test_a_dropped_terminal_saves_the_last_step(tmp_path):
    job, spec = long_job(tmp_path, training={"steps": 10**6}, output={})
    screen, terminal = pty.openpty()
    options = {"stdout": terminal, "stderr": terminal, "stdin": subprocess.DEVNULL}
    options["preexec_fn"] = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # Undo nohup.
    with start("run", job, start_new_session=True, **options) as process:
        os.close(terminal)
        shown = b""
        while b"tokens/s" not in shown:
            shown += os.read(screen, 4096)
        os.close(screen)
        os.killpg(process.pid, signal.SIGHUP)  # As the shell does.
    assert (process.returncode, checkpoint_steps(spec)) == (129, [len(history(spec))])


def test_a_script_that_prints_can_save_after_the_reader_has_gone(tmp_path):
    text = """
        signal.signal(signal.SIGTERM, lambda *_: (print("saving"), (OUT / "saved").touch(), exit()))
        print("running")
        time.sleep(120)
    """
    job = write_job(tmp_path / "job.yaml", script_spec(tmp_path, text).to_dict())
    with start("run", job, "--device", "cpu", "--ranks", 1, start_new_session=True) as process:
        read_until(process, "running\n")
        ctrl_c_that_ends_the_reader(process)
    assert (process.returncode, (tmp_path / "out/saved").exists()) == (130, True)


def test_a_child_in_a_session_of_its_own_ends_when_the_command_is_killed(tmp_path):
    text = """
        import subprocess
        subprocess.Popen(["sleep", "100"], start_new_session=True)
        print("running", flush=True)
        time.sleep(120)
    """
    job = write_job(tmp_path / "job.yaml", script_spec(tmp_path, text).to_dict())
    with start("run", job, "--device", "cpu", "--ranks", 1) as process:
        read_until(process, "running\n")
        family = descendants(process.pid)
        process.kill()
    wait_for("the child to end with the agent", lambda: not any(map(runs, family)), timeout=30)


def test_a_terminal_escape_in_the_output_folder_is_printed_as_text(mptj_here, tmp_path):
    spec = script_spec(tmp_path, "", output={"uri": str(tmp_path / "out\x1b[2J")})
    job = write_job(tmp_path / "job.yaml", spec.to_dict())
    result = mptj_here("run", job, "--device", "cpu", "--ranks", 1)
    assert f"Its output folder is {tmp_path}/out\\x1b[2J" in result.stdout, result.stderr
    assert "\x1b" not in result.stdout
