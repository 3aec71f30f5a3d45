"""From what every rank found, what becomes of each worker. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median_high

from pydantic import Field

from mptj_api.wire import Record

_SLOW_RATIOS = {"cuda": 2, "cpu": 3}
"""A healthy core runs at little over half its speed while another thread shares it."""


class RankFinding(Record):
    """What one rank found."""

    worker: int
    seconds: float | None = None
    """The product's time, as just measured or as the agent remembers. None if it came out wrong."""
    wrong: str = ""
    broken_links: dict[int, str] = Field(default_factory=dict)


class WorkerOutcome(Record):
    """What becomes of one worker."""

    seconds: float | None = None
    """The product's time on the worker's slowest rank."""
    wrong: str = ""
    broken_links: dict[int, str] = Field(default_factory=dict)
    slow: str = ""
    """The figures in words, if the worker is new and far behind its peers."""
    unfit_worker: int | None = None
    """The round's first worker that is wrong or has a broken link."""
    slow_worker: int | None = None


def judge(findings: Sequence[RankFinding], newcomers: set[int], device: str) -> list[WorkerOutcome]:
    """Return each worker's outcome, in the workers' order."""
    wrong = {each.worker: each.wrong for each in findings if each.wrong}
    links: dict[int, dict[int, str]] = defaultdict(dict)
    seconds: dict[int, float] = {}
    for each in findings:
        for peer, trouble in each.broken_links.items():
            links[each.worker][peer] = links[peer][each.worker] = trouble
        if each.seconds is not None and each.worker not in wrong:
            seconds[each.worker] = max(each.seconds, seconds.get(each.worker, 0))
    slow = _slow(seconds, newcomers, _SLOW_RATIOS[device])
    unfit_worker, slow_worker = min(wrong or links, default=None), min(slow, default=None)
    return [
        WorkerOutcome(
            seconds=seconds.get(worker),
            wrong=wrong.get(worker, ""),
            broken_links=links.get(worker, {}),
            slow=slow.get(worker, ""),
            unfit_worker=unfit_worker,
            slow_worker=slow_worker,
        )
        for worker in sorted({each.worker for each in findings})
    ]


def _slow(seconds: dict[int, float], newcomers: set[int], ratio: float) -> dict[int, str]:
    found = {}
    for worker in newcomers & seconds.keys():
        own, peers = seconds[worker], [each for peer, each in seconds.items() if peer != worker]
        usual = median_high(peers) if peers else 0
        if usual and own > ratio * usual:  # A coarse clock may read no time at all.
            found[worker] = (
                f"Worker {worker} took {own * 1000:.3g} ms for the preflight's product, "
                f"{own / usual:.1f} times its peers' median of {usual * 1000:.3g} ms."
            )
    return found
