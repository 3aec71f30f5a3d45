"""Two workers with a GPU each. No data moves, so the bandwidth that they measure means nothing."""

import os
import resource
from pathlib import Path

import pytest
import torch

from mptj_trainer.ranks import rdma
from tests.null_gpu.device import counters, null_gpu
from tests.trainer import harness
from tests.trainer.plants import STEP, around, plant, rank, record, recorded, watch_setups

TRAINING = {"compile": False, "steps": 2, "globalBatchSize": 8, "microBatchSize": 2}
MODEL = {"config": {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 3}}


def play(spec, *planted):
    reports = harness.play_round(spec, null_gpu(), *planted, workers=2, device="cuda")
    assert {report.ending.reason for report in reports} == {"Completed"}, reports
    return reports


@plant
def record_traffic_and_memory(folder):
    """The check's peak of memory, then each step's, with its traffic as foretold and as counted."""

    setups = watch_setups()

    def check(original, network, spec, *args):
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        setup = original(network, spec, *args)
        left = torch.cuda.memory_allocated() - held
        record(folder, {"peak": torch.cuda.max_memory_allocated(), "left": left})
        torch.cuda.reset_peak_memory_stats()
        return setup

    def step(original, loop, *args):
        before = counters()
        original(loop, *args)
        used = counters() - before
        # With two ranks, each sends half of what is gathered or scattered.
        sent = (used["all_gather_bytes"] + used["reduce_scatter_bytes"]) / 2
        found = {
            "peak": torch.cuda.max_memory_allocated(),
            "counted": sent + used["all_reduce_bytes"],
            "foretold": setups[0].sent_bytes,
        }
        record(folder, found)

    around("mptj_trainer.training.network:Network.check", check)
    around(STEP, step)


@plant
def rdma_devices(folder, locked_bytes_by_rank):
    """A plain file stands in for a device, which NCCL opens unless it is told to use sockets."""
    rdma._DEVICES, rdma._may_lock_any, held = Path(folder), lambda: False, []
    resource.getrlimit = lambda _: (0, locked_bytes_by_rank[rank()])
    resource.setrlimit = lambda *_: None

    def build(original, *args):
        assert not any(count for name, count in counters().items() if name.startswith("all_"))
        record(folder, os.environ.get("NCCL_NET"))
        if "NCCL_NET" not in os.environ:
            held.append(Path(folder, "uverbs0").open())  # noqa: SIM115
        return original(*args)

    around("mptj_trainer.training.assembly:Assembly.build", build)


@pytest.mark.parametrize(
    ("strategy", "mode"),
    [("full", "bf16"), ("full", "fp8"), ("gradOp", "bf16"), ("hybrid", "bf16"), ("none", "fp32")],
)
def test_the_check_foretells_a_steps_traffic_and_stays_below_its_memory(
    new_spec, tmp_path, strategy, mode
):
    sharding, precision = {"strategy": strategy}, {"mode": mode}
    spec = new_spec(model=MODEL, training=TRAINING, sharding=sharding, precision=precision)
    lead, second = play(spec, record_traffic_and_memory(tmp_path))
    check, first_step, second_step = recorded(tmp_path, 0)

    assert second_step["foretold"] == pytest.approx(second_step["counted"], rel=0.01)
    assert check["left"] == 0
    assert check["peak"] < first_step["peak"]
    assert lead.setup.all_reduce_bytes_per_second > 0
    assert second.warning.startswith("The workers talk over TCP sockets, not RDMA. The pod has no")


@pytest.mark.parametrize(("lead_may_lock", "network"), [(2**30, None), (2**23, "Socket")])
def test_one_pod_that_can_lock_too_little_puts_all_on_sockets(
    new_spec, tmp_path, lead_may_lock, network
):
    (tmp_path / "uverbs0").touch()
    spec = new_spec(training=TRAINING, precision={"mode": "bf16"})
    warning = play(spec, rdma_devices(tmp_path, [lead_may_lock, 2**30]))[1].warning or ""

    assert recorded(tmp_path) == [network, network]
    assert ("TCP sockets" in warning) == ("LimitMEMLOCK=infinity" in warning) == bool(network)
