"""LoRA at real sizes: frozen weights take two bytes, and only the adapter is reduced or staged."""

import pytest

from mptj_api.sizing.hardware import GIB
from mptj_api.sizing.search import fewest_workers
from tests.null_gpu import jobs
from tests.null_gpu.full_size import PASSES, run_as_planned


@pytest.mark.parametrize(
    ("preset", "ranks", "mode", "lora"),
    [
        ("70b", 8, "bf16", {}),
        ("1b", 1, "bf16", {"dropout": 0.05}),
        ("8b", 8, "fp8", {"targets": ["q_proj", "v_proj"]}),
    ],
)
def test_a_steady_step_is_as_planned(tmp_path, preset, ranks, mode, lora):
    spec = jobs.with_lora(jobs.llama(tmp_path, preset, ranks, mode, packed=True), tmp_path, **lora)
    plan, measured = run_as_planned(spec, tmp_path, packed=True)
    steady, trained = measured.steady, plan.shape.trained
    assert (spec.workers, fewest_workers(plan)) == (1, 1)
    assert trained < plan.shape.parameters / 100
    assert (steady["graphs"], steady["graph_breaks"], steady["host_waits"]) == (0, 0, 0)
    staged = 12 * trained / ranks
    assert measured.steps[0]["pinned_bytes"] == pytest.approx(staged, abs=GIB / 32)
    reduced = PASSES * 4 * trained * (ranks > 1)
    assert steady["reduce_scatter_bytes"] == pytest.approx(reduced, rel=0.01)
