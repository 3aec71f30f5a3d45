"""A queue of jobs to look at: each is in it once, and is with one worker at a time."""

import asyncio
import time

from mptj_operator.state.job import Key


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._dirty: set[Key] = set()
        self._busy: dict[Key, float] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        return self._ready.qsize()

    def add(self, key: Key) -> None:
        if key not in self._dirty:
            self._dirty.add(key)
            if key not in self._busy:
                self._ready.put_nowait(key)

    def add_after(self, key: Key, seconds: float) -> None:
        """Add the job after a delay. Of several such calls, the soonest counts."""
        loop = asyncio.get_running_loop()
        when = loop.time() + seconds
        if timer := self._timers.get(key):
            if timer.when() <= when:
                return
            timer.cancel()
        self._timers[key] = loop.call_at(when, self._ring, key)

    async def get(self) -> Key:
        """Return the next job, and drop its timer, since each pass sets its own."""
        key = await self._ready.get()
        self._dirty.remove(key)
        self._busy[key] = time.monotonic()
        if timer := self._timers.pop(key, None):
            timer.cancel()
        return key

    def done(self, key: Key) -> None:
        del self._busy[key]
        if key in self._dirty:
            self._ready.put_nowait(key)

    def longest_pass(self) -> float:
        """Return for how many seconds the oldest unfinished pass has run."""
        now = time.monotonic()
        return now - min(self._busy.values(), default=now)

    def _ring(self, key: Key) -> None:
        del self._timers[key]
        self.add(key)
