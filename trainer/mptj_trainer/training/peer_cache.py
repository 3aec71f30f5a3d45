"""A new pod takes the compile cache from another worker, so that no rank waits for it to compile.

Caches spread in waves. A worker that has a cache serves a few that have none, and those serve
others in the next wave. Only the round's own workers are asked: the address of a worker that has
left may be a stranger's by now, and whoever can read the output folder can make the job's token.
"""

import time
from functools import partial

from mptj_api.protocol.down import Roster
from mptj_trainer.ranks.world import World
from mptj_trainer.snapshot_buffers.buffers import SnapshotBuffers
from mptj_trainer.snapshot_buffers.compile_cache import CompileCache
from mptj_trainer.snapshot_buffers.holders import Holders
from mptj_trainer.training.preflight import background

PATIENCE_SECONDS = 30.0
"""For all waves together. After that a pod compiles for itself."""
SERVED_AT_ONCE = 4
"""New workers in a wave, for each worker that has a cache."""
_TRIES = 3
_NEITHER, _OFFERS, _WANTS = range(3)


def share_compile_cache(
    world: World,
    roster: Roster,
    buffers: SnapshotBuffers | None,
    cache: CompileCache | None,
    startup_timeout_seconds: float,
) -> None:
    """Fill the cache of each worker that has compiled nothing. All ranks call this.

    The job's token must be in `buffers` by now. A worker's first rank fetches, and its other ranks
    share that cache.
    """
    if roster.size == 1 or not roster.snapshot_port:
        return
    own = None
    if world.local_rank == 0 and buffers and cache:
        patience = min(PATIENCE_SECONDS, startup_timeout_seconds / 2)
        own = _OwnCache(world, Holders(buffers, roster), cache, patience)
    while True:
        world.channel.tick()
        states = [_NEITHER] * roster.size
        states[roster.rank] = own.state if own else _NEITHER
        states = world.add_up(states)
        sources = [roster.peers[place] for place, state in enumerate(states) if state == _OFFERS]
        takers = [place for place, state in enumerate(states) if state == _WANTS]
        if not (wave := takers[: SERVED_AT_ONCE * len(sources)]):
            return
        if own and roster.rank in wave:
            first = wave.index(roster.rank) % len(sources)
            own.take_from_one_of(sources[first:] + sources[:first])


class _OwnCache:
    """One worker's cache, and its tries to fill that cache."""

    def __init__(
        self, world: World, holders: Holders, cache: CompileCache, patience_seconds: float
    ) -> None:
        self.state = _OFFERS if cache.has_graphs() else _WANTS
        self._world, self._holders, self._cache = world, holders, cache
        self._deadline = time.monotonic() + patience_seconds
        self._troubles: dict[str, str] = {}

    def take_from_one_of(self, sources: list[str]) -> None:
        """Ask the first source that has not failed yet, or give up."""
        untried = [address for address in sources if address not in self._troubles]
        began = time.monotonic()
        if not untried or len(self._troubles) >= _TRIES or began >= self._deadline:
            why = "; ".join(f"{address}: {text}" for address, text in self._troubles.items())
            self._end(_NEITHER, f"Compiling anew: no compile cache came ({why or 'out of time'}).")
            return
        address = untried[0]
        fetch = partial(self._fetch, address)
        try:
            size = background.within(self._deadline - began, fetch, self._world.device)
        except Exception as error:  # Compiling is always possible, so nothing ends the round.
            self._troubles[address] = str(error)
            return
        if size is None:
            self._troubles[address] = "its answer is too slow"
            return
        figures = f"{size / 1e6:,.0f} MB in {time.monotonic() - began:.1f} s"
        self._end(_OFFERS, f"Took the compile cache of {address}: {figures}.")

    def _fetch(self, address: str) -> int:
        with self._holders.compile_cache_of(address, self._deadline) as archive:
            return self._cache.unpack(archive)

    def _end(self, state: int, note: str) -> None:
        self.state = state
        self._world.channel.note(note)
