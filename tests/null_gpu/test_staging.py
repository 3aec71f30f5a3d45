"""The host memory that checkpoints take: a snapshot's, exactly a shard, or none."""

import ctypes
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.profiler import ProfilerActivity, profile

from mptj_trainer.output.checkpoints import checkpoint, staging
from mptj_trainer.stores.folders import Folder
from tests.null_gpu import faults
from tests.null_gpu.device import counters, null_gpu
from tests.null_gpu.pinning import address_space, pinned_at_once
from tests.trainer import plants
from tests.trainer.harness import checkpoint_steps, train
from tests.trainer.output.test_checkpoints import unstaged
from tests.trainer.output.test_export import exported
from tests.trainer.resident import fresh_process
from tests.trainer.snapshots.crew import Crew

FOUR_FILES = plants.set_attribute("mptj_trainer.output.export:MAX_FILE_BYTES", 25_000)
SMALL_PIECES = plants.set_attribute("mptj_trainer.output.checkpoints.host_shard:PIECE_BYTES", 8192)
EAGER = {"training": {"compile": False, "steps": 2}, "precision": {"mode": "bf16"}}


@pytest.fixture(scope="module")
def process():
    with fresh_process() as pool:
        yield pool


@plants.plant
def record_pinned_bytes(folder):
    def wrapper(original, *args, **kwargs):
        before = counters()["pinned_bytes"]
        original(*args, **kwargs)
        plants.record(folder, counters()["pinned_bytes"] - before)

    for method in ("stage", "save"):
        plants.around(
            f"mptj_trainer.output.checkpoints.checkpointer:Checkpointer.{method}", wrapper
        )


@pytest.fixture(scope="module")
def first_round(new_spec, tmp_path_factory):
    spec, pinned = (
        new_spec(**EAGER, recovery={"snapshots": False}),
        tmp_path_factory.mktemp("pinned"),
    )
    planted = FOUR_FILES, SMALL_PIECES, pinned_at_once(), record_pinned_bytes(pinned)
    train(spec, null_gpu(), *planted, device="cuda", ranks=2)
    return spec, pinned


def test_a_rank_pins_exactly_its_shard_and_at_the_start(first_round):
    spec, pinned = first_round
    for rank in (0, 1):
        (path,) = Path(spec.output.uri).glob(f"checkpoints/*02-*/shard-0000{rank}.safetensors")
        shard_bytes = sum(tensor.nbytes for tensor in load_file(path).values())
        assert plants.recorded(pinned, rank) == [shard_bytes, 0]


@plants.plant
def a_worker_a_rank_in_the_export():
    def wrapper(original, sharded, tokenizer, world, *more):
        world.local_size = 1
        original(sharded, tokenizer, world, *more)

    plants.around("mptj_trainer.training.round:export", wrapper)


def test_three_ranks_resume_save_with_no_staging_and_share_the_export(first_round, tmp_path):
    spec = first_round[0].but(training=first_round[0].training.but(steps=3))
    before = exported(spec)
    planted = FOUR_FILES, unstaged(), record_pinned_bytes(tmp_path), a_worker_a_rank_in_the_export()
    run = train(spec, null_gpu(), *planted, device="cuda", ranks=3)
    assert (run.heard("step"), checkpoint_steps(spec)) == ([3], [2, 3])
    assert plants.recorded(tmp_path) == [0] * 3
    assert exported(spec) == before, "the null GPU's weights are always 0"


@plants.plant
def pinning_never_ends():
    def init(original, *args):
        faults.set_faults(slow_pin=1)
        original(*args)

    plants.around("mptj_trainer.output.checkpoints.host_shard:HostShard.__init__", init)


@plants.plant
def record_registered_bytes(folder):
    """What each `HostShard` of the rank has pinned, as each step begins."""
    shards = []

    def init(original, shard, *args):
        original(shard, *args)
        shards.append(shard)

    def step(original, *args):
        plants.record(folder, [sum(piece.nbytes for piece in each._pinned) for each in shards])
        return original(*args)

    plants.around("mptj_trainer.output.checkpoints.host_shard:HostShard.__init__", init)
    plants.around(plants.STEP, step)


def test_no_step_snapshot_or_save_waits_for_a_pin(new_spec, tmp_path):
    """Through a crash, and on at another size from memory, with tensors that span pieces."""
    training = EAGER["training"] | {"steps": 6, "logEverySteps": None}
    spec = new_spec(**EAGER | {"training": training}, output={"checkpointEverySteps": 2})
    planted = null_gpu(), faults.faults_in(tmp_path), SMALL_PIECES
    with closing(Crew(spec, *planted, device="cuda")) as crew:
        workers = crew.hire(2)
        crew.play(workers, pinning_never_ends(), plants.fault_at(3, "SIGKILL"))
        assert checkpoint_steps(spec) == [2]
        crew.lose(workers[0])
        report = crew.play(workers[1:], pinned_at_once(), record_registered_bytes(tmp_path))
    assert (report.ending.reason, report.setup.from_snapshot) == ("Completed", True)
    assert (report.setup.resumed_from_step, checkpoint_steps(spec)) == (2, [2, 4, 6])
    (path,) = Path(spec.output.uri).glob("checkpoints/*06-*/shard-00000.safetensors")
    two_snapshots = [pytest.approx(path.stat().st_size, abs=2 * 8192)] * 2
    assert plants.recorded(tmp_path)[-1] == two_snapshots, "and no third copy"


def staged(shard, note=print):
    """A staging of the shard, once its pinning is over."""
    with ThreadPoolExecutor(1) as thread, mock.patch.object(staging, "new_pages", address_space):
        copy = staging.Staging(shard, thread, note)
        copy.room.result()[0].pinning.exception()
    return copy


def stage_and_let_go():
    shard = {str(n): torch.empty(896, 8192, device="cuda") for n in range(900)}
    shard["embedding"] = torch.empty(128256, 4096, device="cuda")
    tensors = (copy := staged(shard)).copy(shard)
    seen = all(tensor.is_pinned() for tensor in tensors.values()), counters()["pinned_bytes"]
    del copy, tensors
    for thread in threading.enumerate():
        if thread.name == "pinning":
            thread.join()
    gc.collect()
    return *seen, counters()["pinned_bytes"]


def test_a_shard_with_a_tensor_of_2_gb_is_pinned_exactly_and_unpinned_after_use(process):
    assert process.apply(stage_and_let_go) == (True, 4 * (900 * 896 * 8192 + 128256 * 4096), 0)


def stage_a_gibibyte(folder, code):
    shard, notes = {"weight": torch.empty(2**28, device="cuda")}, []
    (folder / "pin.0").write_text(str(code))
    with mock.patch.dict(os.environ, NULL_GPU_FAULTS=str(folder), RANK="0"):
        copy = staged(shard, notes.append)
    try:
        return copy.copy(shard)["weight"].is_pinned(), notes
    except RuntimeError as error:
        return str(error)


def test_a_host_that_refuses_to_pin_still_gets_its_copy_and_a_broken_gpu_raises(process, tmp_path):
    is_pinned, (note,) = process.apply(stage_a_gibibyte, [tmp_path, 2])
    assert (is_pinned, "cudaErrorMemoryAllocation" in note) == (False, True)
    assert "214" in process.apply(stage_a_gibibyte, [tmp_path, 214])


def break_the_rules_of_pinning():
    pages = torch.frombuffer(address_space(2**31), dtype=torch.uint8)
    runtime, start = ctypes.CDLL(None), pages.data_ptr()

    def pin(offset, size):
        return runtime.cudaHostRegister(ctypes.c_void_p(start + offset), ctypes.c_size_t(size), 0)

    def copy(offset, size):
        to, device_to_host = ctypes.c_void_p(start + offset), 2
        return runtime.cudaMemcpyAsync(to, None, ctypes.c_size_t(size), device_to_host, None)

    codes = pin(0, 2**31), pin(0, 4096), pin(4096, 4096), copy(4096, 4096), copy(4000, 200)
    for offset in (0, 4096):
        runtime.cudaHostUnregister(ctypes.c_void_p(start + offset))
    runtime.cudaGetLastError()
    return codes


def test_the_null_gpu_refuses_a_large_pin_and_a_copy_across_two(process):
    assert process.apply(break_the_rules_of_pinning) == (1, 0, 0, 0, 1)


def write_from_the_device(path):
    shard = {"weight": torch.empty(2**26, device="cuda")}
    # The null GPU's reads touch no pages, so count what is allocated.
    with profile(profile_memory=True, activities=[ProfilerActivity.CPU]) as trace:
        checkpoint.write_shard(Folder.at(str(path)), 0, shard, lambda: None)
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return counters()["pinned_bytes"], max(accumulate(event.nbytes() for event in events))


def test_with_no_staging_a_shard_streams_from_the_device(process, tmp_path):
    assert process.apply(write_from_the_device, [tmp_path]) == (0, 32 * 2**20)
    assert load_file(tmp_path / "shard-00000.safetensors")["weight"].shape == (2**26,)
