"""What a script's ranks agree on, through the rendezvous store: its collectives are its own."""

import math
import time

from torch._C._distributed_c10d import Store

_STOP, _READY, _ENDED, _CUT_SHORT, _LEFT = "stop", "ready", "ended", "cut-short", "left"
_LOOKS_A_SECOND = 1000
"""Of all ranks together."""
_READY_SECONDS = 3


class Agreement:
    """One number in the store decides each call of `should_stop`, so no rank waits for another.

    At `n` >= 0, calls up to `n` are answered no. At `-n`, calls from `n` on are answered yes.
    """

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._known = self._calls = 0
        self._look_at = 0.0
        store.add(_STOP, 0)

    def should_stop(self) -> bool:
        self._calls += 1
        while 0 <= self._known < self._calls:
            self._propose(self._calls)
        return 0 < -self._known <= self._calls

    def ask_to_stop(self) -> bool:
        """False if no rank has ever called `should_stop`, so that only a signal can tell it."""
        while self._known >= 0:
            self._propose(-self._known - 1)
        return self._known != -1

    def is_stopping(self) -> bool:
        self._known = self._store.add(_STOP, 0)
        return self._known < 0

    def a_peer_awaits_the_signal(self) -> bool:
        """An evicted worker is told long before the others. This looks only now and then."""
        if not self._known and (now := time.monotonic()) >= self._look_at:
            self._look_at = now + max(self._size / _LOOKS_A_SECOND, 0.1)
            self.is_stopping()
        return self._known == -1

    def await_peers(self) -> None:
        """Before the signal: a rank that died of it would fail those that are yet to get it."""
        self._store.add(_READY, 1)
        self._wait_for_all(_READY, _READY_SECONDS, longest_pause=max(self._size / 10_000, 0.002))

    def end(self, *, cut_short: bool) -> bool:
        """Wait for all ranks' scripts to exit, and say whether every one ran to its end."""
        self._store.add(_CUT_SHORT, cut_short)
        self._store.add(_ENDED, 1)
        self._wait_for_all(_ENDED)
        return not self._store.add(_CUT_SHORT, 0)

    def leave(self) -> None:
        """The store goes with the lead."""
        self._store.add(_LEFT, 1)
        if self._rank == 0:
            self._wait_for_all(_LEFT)

    def _propose(self, number: int) -> None:
        self._known = int(self._store.compare_set(_STOP, str(self._known), str(number)))

    def _wait_for_all(
        self, key: str, seconds: float = math.inf, longest_pause: float = 0.5
    ) -> None:
        pause, deadline = 0.002, time.monotonic() + seconds
        while self._store.add(key, 0) < self._size and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(1.2 * pause, longest_pause)
