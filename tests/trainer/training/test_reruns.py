"""A manifest that will not do what its author may think gets a word."""

import pytest

from mptj_api.protocol.figures import Progress
from mptj_trainer.output.run import read_done
from mptj_trainer.stores.folders import Folder
from mptj_trainer.training import reruns
from tests.trainer.harness import column, train


def changed(spec, **training):
    return spec.but(training=spec.training.but(**training))


def test_a_finished_run_names_what_had_no_effect_and_extending_it_tells_of_the_jump(new_spec):
    spec = new_spec(training={"steps": 2})
    train(spec)
    assert train(spec).heard("warning") == []
    other = changed(spec, learning_rate=1e-5, warmup_steps=1)
    (warning,) = train(other, ranks=2).heard("warning")
    assert warning.endswith(
        "No effect: training.learningRate (it was 0.003), training.warmupSteps (it was not set)."
    )

    done = read_done(Folder.at(spec.output.uri))
    unrecorded = done.but(settings={k: v for k, v in done.settings.items() if "spikes" not in k})
    assert reruns.without_effect(spec, unrecorded) is None
    assert "training.spikes" in reruns.without_effect(changed(spec, spikes="skip"), unrecorded)

    by_the_first_release = done.but(settings=None)
    assert reruns.without_effect(spec, by_the_first_release) is None
    assert "the last rate was 0.0003" in reruns.without_effect(other, by_the_first_release)

    (warning,) = train(changed(spec, steps=8)).heard("warning")
    before, after = column(spec, "learning_rate")[1:3]
    assert f"jump from {before:.3g} to {after:.3g}" in warning


@pytest.mark.parametrize(
    ("training", "step"),
    [({"decaySteps": 100}, 100), ({"schedule": "constant"}, 100), ({"schedule": "wsd"}, 80)],
)
def test_an_extension_that_keeps_the_rate_gets_no_warning(new_spec, training, step):
    last = Progress(step=step, total_steps=100)
    assert reruns.rate_jump(new_spec(training=training).training, last, 200) is None


def test_a_warm_up_is_held_against_the_steps_that_epochs_come_to(new_spec):
    spec = new_spec(training={"steps": None, "epochs": 1e-4, "warmupSteps": 50})
    (warning,) = train(spec).heard("warning")
    assert f"is 50 and the run ends at step {column(spec, 'step')[-1]}" in warning
