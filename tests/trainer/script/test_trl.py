"""The DPO example as a user runs it, on a tiny model: stopped, and resumed at another size."""

import json
import signal

from transformers import AutoModelForCausalLM, TrainerControl, TrainerState

from mptj.transformers import Callback
from scripts.generate import ROOT
from tests.cli.command import mptj, start
from tests.trainer import reference


def test_the_example_stops_with_no_step_lost_and_learns(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Or TRL sends telemetry to the Hub.
    model, output = reference.save_model(tmp_path / "base"), tmp_path / "out"
    arguments = json.dumps(["--model", str(model), "--steps", "30", "--rate", "1e-3"])
    command = (
        *("run", ROOT / "examples/dpo-trl.yaml", "--claim", f"training={ROOT / 'examples'}"),
        *("--output", output, "--device", "cpu", "--set", f"script.args={arguments}"),
        *("--set", "precision.mode=fp32", "--set", f"env=[{{name: HF_HOME, value: {tmp_path}}}]"),
    )
    with start(*command, "--ranks", 2) as first:
        seen = [next(line for line in first.stdout if line.startswith("step "))]
        first.send_signal(signal.SIGINT)
        seen += first.stdout.readlines()
    (saved,) = (int(path.name.rpartition("-")[2]) for path in output.glob("checkpoints/check*"))
    assert (first.returncode, (output / "model").exists()) == (130, False), seen
    assert f"Stopped at step {saved}." in seen[-1]

    second = mptj(*command, "--ranks", 1)
    assert second.returncode == 0, second.stdout + second.stderr
    steps = [line for line in second.stdout.splitlines() if line.startswith("step ")]
    assert steps[0].startswith(f"step {saved + 1}/30")
    assert "tokens/s" in steps[-1]
    assert float(steps[-1].split()[3]) < 0.6, "DPO's loss begins at 0.69"
    AutoModelForCausalLM.from_pretrained(output / "model")


def test_a_trainer_that_stops_early_has_no_steps_left_to_hang_in(monkeypatch):
    told = []
    monkeypatch.setattr("mptj.report", lambda step, **figures: told.append((step, figures)))
    Callback().on_train_end(None, TrainerState(global_step=4, max_steps=100), None)
    assert told == [(4, {"total_steps": 4})]


def test_a_logged_step_is_first_reported_with_its_own_loss(monkeypatch):
    """Step 2 is not logged, and another callback calls off the logging of step 3."""
    told, callback = [], Callback()
    monkeypatch.setattr("mptj.report", lambda step, **figures: told.append((step, figures)))
    for step, should_log, loss in (
        (1, True, 3.0),
        (2, False, None),
        (3, True, None),
        (4, True, 1.0),
    ):
        control = TrainerControl(should_log=should_log)
        callback.on_step_begin(None, TrainerState(global_step=step - 1), control)
        state = TrainerState(global_step=step, max_steps=4, num_input_tokens_seen=10 * step)
        callback.on_step_end(None, state, control)
        if loss:
            callback.on_log(None, state, control, logs={"loss": loss})
    assert [(step, each.get("loss")) for step, each in told] == [
        (1, 3),
        (2, None),
        (3, None),
        (4, 1),
    ]
    assert {(each["tokens"], each["total_steps"]) for _, each in told} == {(10, 4)}
