"""NUMA binding of forked ranks, with files in place of /sys."""

import os
from pathlib import Path

import torch

from tests.null_gpu.device import null_gpu
from tests.trainer.harness import play_round
from tests.trainer.plants import around, plant, record, recorded, set_attribute


@plant
def record_cpus(folder):
    """Records the CPUs of the rank's threads and torch's count of threads, and ends the round."""

    def round_(_original, _round, _assignment, _roster, world, *_):
        threads = [int(each.name) for each in Path("/proc/self/task").iterdir()]
        cpus = sorted(set().union(*map(os.sched_getaffinity, threads)))
        record(folder, [cpus, torch.get_num_threads()])
        world.meet()
        raise RuntimeError("far enough")

    del os.environ["MPTJ_THREADS"]
    around("mptj_trainer.training.round:Round.__init__", round_)


def test_each_rank_runs_beside_its_gpu_and_keeps_its_share_of_threads(new_spec, tmp_path):
    cpus = sorted(os.sched_getaffinity(0))
    share = max(len(cpus) // 2, 1)
    nodes = cpus[-share:], cpus[:share]
    for index, node in enumerate(nodes):
        (device := tmp_path / f"0000:0{index}:00.0").mkdir()
        (device / "local_cpulist").write_text(",".join(map(str, node)))
    planted = set_attribute("mptj_trainer.ranks.numa:_PCI_DEVICES", tmp_path), record_cpus(tmp_path)
    spec = new_spec(sharding={"cpuOffload": True})
    play_round(spec, null_gpu(), *planted, device="cuda", ranks=2)
    assert recorded(tmp_path) == [[node, share] for node in nodes]
