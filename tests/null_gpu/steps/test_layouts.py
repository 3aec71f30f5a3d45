"""Long rows and large mixtures of experts, at their real sizes, in the layouts that they get."""

import pytest

from tests.null_gpu import jobs
from tests.null_gpu.full_size import run_as_planned


def assert_steady(measured, host_waits=0):
    steady = measured.steady
    print("precision= graphs", measured.steps[0]["graphs"])
    assert "compile" in measured.setup.optimisations
    assert (steady["graphs"], steady["graph_breaks"], steady["host_waits"]) == (0, 0, host_waits)


@pytest.mark.parametrize("length", [131072, 32768, 2**20, 4_000_000])
def test_long(tmp_path, length):
    _, measured = run_as_planned(jobs.long_rows(tmp_path, length, 2), tmp_path)
    assert_steady(measured)


@pytest.mark.parametrize(
    "name,ranks", [("qwen3-30b-a3b", 16), ("gpt-oss-20b", 16), ("qwen3-235b-a22b", 128)]
)
def test_moe(tmp_path, name, ranks):
    _, measured = run_as_planned(jobs.mixture(tmp_path, name, ranks), tmp_path, packed=False)
    assert_steady(measured)
