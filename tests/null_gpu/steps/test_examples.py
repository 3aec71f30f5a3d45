"""The GPU examples from end to end, compiled, with a smaller model."""

import os
from contextlib import closing
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from mptj_trainer.training import peer_cache
from tests.null_gpu import jobs
from tests.null_gpu.device import null_gpu
from tests.trainer import plants
from tests.trainer.harness import column, history
from tests.trainer.snapshots.crew import Crew, at_every_step

SMALL = {
    "model": {"preset": "135m", "config": {"num_hidden_layers": 2}},
    "training": {
        "steps": 4,
        "epochs": None,
        "globalBatchSize": 8,
        "microBatchSize": 2,
        "evalEverySteps": 2,
    },
    "output": {"checkpointEverySteps": 2},
    "recovery": {"maxFailures": 0},
}


def cache_in(folder):
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


@pytest.fixture
def old_cache(name, monkeypatch):
    """The first round's cache, which the agents serve. It is kept beside the tier's larger one."""
    variables = cache_in(Path(os.environ["TRITON_CACHE_DIR"]).with_name(name))
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    return plants.environment(variables)


@plants.plant
def new_cache(place, folder):
    """An empty cache for the worker at that place."""
    peer_cache.PATIENCE_SECONDS = 600  # This machine may be busy.

    def launch(original, plan, *args):
        if plan.roster.rank == place:
            os.environ.update(cache_in(folder))
        return original(plan, *args)

    plants.around("mptj_trainer.agent.processes.torchrun:_torchrun", launch)


@plants.plant
def record_compiling(folder):
    """The compilers' own counts, for the whole round."""

    def play(original, round_):
        from triton import knobs

        kernel_hits = []
        knobs.compilation.listener = lambda cache_hit, **_: kernel_hits.append(cache_hit)
        reason = original(round_)
        counters = torch._dynamo.utils.counters
        counts = counters["inductor"] + counters["aot_autograd"]
        compiled = {
            name: counts[name]
            for cache in ("fxgraph_cache", "autograd_cache")
            for name in (f"{cache}_miss", f"{cache}_bypass", f"{cache}_guard_miss")
        } | {"triton_compilations": kernel_hits.count(False)}
        loaded = counts["autograd_cache_hit"], counters["stats"]["unique_graphs"]
        plants.record(folder, [{name: n for name, n in compiled.items() if n}, *loaded])
        return reason

    plants.around("mptj_trainer.training.round:Round.play", play)


@pytest.mark.parametrize(
    ("name", "sm", "mode", "tuned", "ranks", "workers", "snapshots"),
    [
        ("pretrain-h100", 90, "fp8", {"cudnnAttention", "fp8AllGather"}, 1, 2, True),
        ("finetune-chat-a100", 80, "bf16", {"flexAttention"}, 2, 1, True),
        ("lora-chat", 90, "bf16", {"flexAttention"}, 1, 2, False),
    ],
)
def test_steps_a_crash_a_new_worker_that_compiles_nothing_and_an_export(
    tmp_path, old_cache, name, sm, mode, tuned, ranks, workers, snapshots
):
    """The second round has the lead and a new worker, so a job of one worker has grown."""
    spec = jobs.example(name, tmp_path, **SMALL)
    spec = spec.but(recovery=spec.recovery.but(snapshots=snapshots))
    crew = Crew(spec, old_cache, null_gpu(sm=sm), at_every_step(), ranks=ranks, device="cuda")
    with closing(crew):
        *old, new = crew.hire(workers + 1)
        crashed = crew.play(old, plants.fault_at(4, "raise"))
        assert "planted crash" in crashed.ending.message
        assert {"compile", *tuned} <= set(crashed.setup.optimisations)

        crew.lose(*old[1:])
        planted = new_cache(1, tmp_path / "cache"), record_compiling(tmp_path)
        resumed = crew.play([old[0], new], *planted)
    assert resumed.ending.reason == "Completed", resumed.ending
    assert resumed.setup.resumed_from_step == (3 if snapshots else 2)
    assert resumed.setup.optimisations == crashed.setup.optimisations
    for rank in range(ranks, 2 * ranks):
        ((compiled, loaded, graphs),) = plants.recorded(tmp_path, rank)
        assert compiled == {}, [event.note for event in crew.heard if event.note]
        assert loaded == graphs >= 4, "the blocks and the loss, to train and to evaluate"

    sizes = column(spec, "world_size")
    assert (sizes[0], sizes[-1]) == (workers * ranks, 2 * ranks)
    assert set(column(spec, "precision")) == {mode}
    assert "eval_loss" in history(spec)[-1]
    exported = Path(spec.output.uri, "model")
    _, found = AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(found.values()), found
