"""What watching the layers costs a compiled step, and FP8's recipes, exclusions and moves."""

import pytest

from mptj_api.sizing.memory import Deployment
from mptj_cli.plan import model_shape
from mptj_trainer.numerics.fp8_errors import LayerError
from tests.null_gpu import jobs
from tests.null_gpu.device import counters
from tests.null_gpu.full_size import H100_BYTES, run_steps
from tests.trainer import plants

LAYER = "model.layers.1.mlp.down_proj"
COUNTS = ("graphs", "graph_breaks", "host_waits", "all_reduces", "all_gathers")


@plants.plant
def serves_badly(name):
    """The null GPU computes no error to find."""

    def read(original, errors):
        found = original(errors)
        return found | {name: LayerError(1, 0.9, broke=False)} if name in found else found

    plants.around("mptj_trainer.numerics.fp8_errors:Fp8Errors.read", read)


@plants.plant
def record_waits_within(folder):
    """What queueing a step waits for, and how many all-reduces are queued with the step."""

    def take(original, *args):
        before = counters()
        original(*args)
        used = counters() - before
        plants.record(folder, [used["host_waits"], used["all_reduces"]])

    plants.around("mptj_trainer.step.queue:StepQueue.take", take)


def small(folder, fp8, **changes):
    """Every third step is logged. Activations outweigh all else, as the vocabulary is small."""
    model = {"config": {"num_hidden_layers": 4, "vocab_size": 1024}}
    training = {"logEverySteps": 3, "globalBatchSize": 16, "microBatchSize": 4}
    return jobs.llama(
        *(folder, "1b", 2, "fp8"), model=model, training=training, precision={"fp8": fp8}, **changes
    )


def counts(step):
    return {name: step[name] for name in COUNTS}


def assert_as_planned(spec, step):
    choice = Deployment(spec, model_shape(spec), "fp8", 1, H100_BYTES).choose()
    assert choice.footprint.total == pytest.approx(step["allocated"], rel=0.1)


@pytest.mark.parametrize(
    ("fp8", "gathered_bytes_a_weight"),
    [({"recipe": "rowwise"}, 2), ({"exclude": ["*.down_proj"]}, 1.276)],
    ids=["rowwise", "exclude"],
)
def test_a_logged_step_runs_the_same_graphs_and_leaves_nothing_behind(
    tmp_path, fp8, gathered_bytes_a_weight
):
    spec = small(tmp_path, fp8)
    (waits := tmp_path / "waits").mkdir()
    _, before, logged, after = run_steps(spec, tmp_path, record_waits_within(waits), steps=4).steps
    assert (before["graphs"], before["graph_breaks"], before["host_waits"]) == (0, 0, 0)
    assert counts(after) == counts(before)
    assert (logged["graphs"], logged["graph_breaks"]) == (0, 0)
    assert logged["all_reduces"] == before["all_reduces"] + 2, "the ranges, and the errors"
    queued = [[0, step["all_reduces"]] for step in (before, logged, after)]
    assert plants.recorded(waits)[1:] == queued, "none is left for when the GPU is idle"
    assert after["allocated"] == pytest.approx(before["allocated"], rel=0.002)
    assert_as_planned(spec, after)
    shape = model_shape(spec)
    weights = 2 * (2 * shape.layers - 1) * shape.block
    assert after["all_gather_bytes"] == pytest.approx(gathered_bytes_a_weight * weights, rel=0.02)


def test_a_move_compiles_one_block_once(tmp_path):
    spec = small(tmp_path, {"adaptive": True}, sharding={"activationCheckpointing": "selective"})
    measured = run_steps(spec, tmp_path, serves_badly(LAYER), steps=7)
    assert [step["graphs"] for step in measured.steps[1:]] == [0, 0, 1, 0, 0, 0]
    before, after = measured.steps[1], measured.steps[-1]
    assert (after["graph_breaks"], after["host_waits"]) == (0, 0)
    assert counts(after) == counts(before)
    assert "fp8AllGather" not in measured.setup.optimisations
    assert_as_planned(spec, after)
