"""Work that may hang, on a thread that nobody has to wait for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import torch

_Result = TypeVar("_Result")


def begin(work: Callable[[], _Result], device: torch.device) -> Future[_Result]:
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # This thread's own would be GPU 0.
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def within(seconds: float, work: Callable[[], _Result], device: torch.device) -> _Result | None:
    """None if it takes longer."""
    future = begin(work, device)
    return future.result() if wait([future], seconds).done else None
