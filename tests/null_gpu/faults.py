"""Plants for the faults that library/*.c knows."""

import ctypes
import os
import tempfile
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import torch

from tests.trainer.plants import STEP, around, first_time, plant, rank, record, watch_setups


def set_faults(**codes):
    """For this rank, from now on."""
    for kind, code in codes.items():
        Path(os.environ["NULL_GPU_FAULTS"], f"{kind}.{rank()}").write_text(str(code))


@plant
def faults_in(folder):
    """Each round begins with none. It comes before the other plants of this file."""
    os.environ["NULL_GPU_FAULTS"] = tempfile.mkdtemp(dir=folder)


@plant
def from_the_start(on_rank=0, **codes):
    for kind, code in codes.items():
        Path(os.environ["NULL_GPU_FAULTS"], f"{kind}.{on_rank}").write_text(str(code))


@plant
def at_step(step, on_rank=0, *, once=None, only_with=None, note_time_in=None, **codes):
    setups = watch_setups()

    def wrapper(original, loop, number, share):
        in_use = only_with in (None, *setups[0].optimisations)
        if number == step and rank() == on_rank and in_use and first_time(once):
            loop.saving.checkpointer.wait()  # So that tests know what is committed.
            loop.saving.snapshots.wait()
            if note_time_in:
                record(note_time_in, time.time())
            set_faults(**codes)
        return original(loop, number, share)

    around(STEP, wrapper)


@plant
def before(target, on_rank=0, **codes):
    def wrapper(original, *args, **kwargs):
        if rank() == on_rank:
            set_faults(**codes)
        return original(*args, **kwargs)

    around(target, wrapper)


@plant
def launch_holding_the_lock():
    """Each step begins with collectives, and a launch that keeps Python's lock as Inductor's do."""

    def wrapper(original, *args, **kwargs):
        for _ in range(2):
            torch.distributed.all_reduce(torch.empty(1, device="cuda"))
        ctypes.PyDLL(None).cuLaunchKernel()
        return original(*args, **kwargs)

    around("mptj_trainer.step.stepper:Stepper.train", wrapper)


@plant
def break_in_collective(code):
    """And then wait, as for a peer, without another call to CUDA."""

    def step(*_):
        set_faults(late_peer=1)
        torch.distributed.all_reduce(torch.ones(1, device="cuda"))
        set_faults(cuda=code)
        threading.Event().wait()

    around(STEP, step)


@plant
def break_in_destructor(code):
    """Freeing a tensor that another stream uses records an event, where nothing can be caught."""

    def step(*_):
        tensor = torch.ones(1, device="cuda")
        tensor.record_stream(torch.cuda.Stream())
        set_faults(cuda=code)
        del tensor

    around(STEP, step)


@plant
def driver_started_before_fork():
    """Behind torch's back, as some library's import may."""
    ctypes.CDLL(None).cuInit(0)


@plant
def no_watching():
    """Only the rank's own checks are left, as when the watching thread gets no turn."""
    around("mptj_trainer.ranks.nccl:watching", lambda *_: nullcontext())
