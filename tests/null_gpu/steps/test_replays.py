"""A replay on the CUDA path. The null GPU gives only zeros, so the test calls a step withheld."""

from tests.null_gpu import jobs
from tests.null_gpu.device import null_gpu
from tests.null_gpu.steps.test_examples import SMALL
from tests.trainer import plants, probes
from tests.trainer.harness import column, merged, train
from tests.trainer.plants import around, plant


@plant
def withhold_the_second_step():
    from mptj_trainer.step.stepper import StepResult

    results = []

    def keep(original, *args, **kwargs):
        results.append(original(*args, **kwargs))
        return results[-1]

    around(probes.TRAIN, keep)
    StepResult.was_withheld = property(lambda result: any(result is r for r in results[1:2]))


def test_a_replay_and_the_steps_behind_it_compile_nothing_anew(tmp_path):
    changes = merged(SMALL, {"training": {"evalEverySteps": 4}, "recovery": {"snapshots": False}})
    spec = jobs.example("pretrain-h100", tmp_path, **merged(changes, {"output": None}))
    planted = null_gpu(), withhold_the_second_step(), probes.record_graphs(tmp_path)
    run = train(spec, *planted, device="cuda", ranks=2)
    assert [suspect.step for suspect in run.heard("suspect")] == [2]
    graphs = plants.recorded(tmp_path, of_rank=0)
    assert (len(graphs), len(set(graphs)), column(spec, "step")) == (6, 1, [4])
