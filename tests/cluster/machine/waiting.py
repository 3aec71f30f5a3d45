"""Waiting on conditions."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_for(
    description: str,
    condition: Callable[[], T | None],
    timeout: float = 60,
    *,
    interval: float = 0.2,
    explain: Callable[[], object] | None = None,
) -> T:
    """Return the first truthy value of `condition`, polled for `timeout` seconds.

    `description` completes "waiting for ...". What `explain` returns is added to the error.
    """
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            detail = f"\n{explain()}" if explain else ""
            raise TimeoutError(
                f"Gave up after {timeout:g} s waiting for {description}; last saw {value!r}{detail}"
            )
        time.sleep(interval)
    return value
