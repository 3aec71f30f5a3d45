"""Making NCCL's failures the rank's own to tell, where torch would abort the process."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from mptj_trainer.ranks.faults import CollectiveFailedError

_WATCH_SECONDS = 0.25
_SETTINGS = {
    # torch's watchdog thread would abort the process on any error, before the rank can say which.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # It waits four times this, a minute by default, before it aborts a failed collective.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
    # It also prints that collective's recorded stack, which takes Python's lock, which a launch
    # queued behind the collective may hold. With no recorder at all, nothing would be counted.
    "TORCH_FR_BUFFER_SIZE": "1",
    # A hung GPU has enqueued and completed as much as those that wait for it, but started less.
    "TORCH_NCCL_ENABLE_TIMING": "1",
}


def configure() -> None:
    """Call it before the first process group is made. The job's own environment prevails."""
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)


def raise_if_failed(device: torch.device) -> None:
    """Raise if the GPU or any collective has failed. It does not wait for the GPU.

    torch notes a collective's error before it aborts the collective, so this knows of it by the
    time that any result can be read.
    """
    groups = list(dist.distributed_c10d._world.pg_map)
    backends = [g._get_backend(device) for g in groups if torch.device("cuda") in g._device_types]
    errors = {backend.get_error() for backend in backends} - {ErrorType.SUCCESS}
    # A broken GPU fails its collectives too, and is then the cause and no echo.
    torch.cuda.default_stream(device).query()
    if errors:
        raise CollectiveFailedError(
            f"An NCCL collective failed ({errors.pop().name}), as when a peer or the network "
            "does. The worker's log has NCCL's own words."
        )


@contextmanager
def watching(device: torch.device, report: Callable[[Exception], None]) -> Iterator[None]:
    """Report such a failure at once: the rank itself may be waiting for something else."""
    over = threading.Event()

    def watch() -> None:
        try:
            torch.cuda.set_device(device)  # This thread's own would be GPU 0.
            while not over.wait(_WATCH_SECONDS):
                raise_if_failed(device)
        except Exception as error:
            report(error)

    if device.type == "cuda":
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()
