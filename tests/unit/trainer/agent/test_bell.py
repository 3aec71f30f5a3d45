"""The pause that a ring cuts short."""

import asyncio
import time

from mptj_trainer.agent.round.bell import Bell


def test_a_ring_ends_one_sleep_whether_it_comes_before_or_during_it() -> None:
    async def sleep_thrice() -> float:
        bell = Bell()
        async with asyncio.timeout(30):
            bell.ring()
            await bell.wait(60)
            asyncio.get_running_loop().call_soon(bell.ring)
            await bell.wait(60)
        began = time.monotonic()
        await bell.wait(0.05)
        return time.monotonic() - began

    assert asyncio.run(sleep_thrice()) > 0.04
