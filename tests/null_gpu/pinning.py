"""Plants for measuring the host memory that a rank pins."""

import mmap

from tests.trainer.plants import around, plant

CHECKPOINTS = "mptj_trainer.output.checkpoints"
_MAP_NORESERVE = 0x4000


@plant
def pinned_at_once():
    """Memory is pinned before the round goes on, so that a count of it is no race."""

    def host_shard(original, shard, *args):
        original(shard, *args)
        shard.pinning.result()

    def staging(original, staged, *args):
        original(staged, *args)
        staged.room.result()

    around(f"{CHECKPOINTS}.host_shard:HostShard.__init__", host_shard)
    around(f"{CHECKPOINTS}.staging:Staging.__init__", staging)


def address_space(size):
    """In place of `new_pages`, at sizes that the test machine may not have."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)


@plant
def untouched_staging():
    around(f"{CHECKPOINTS}.staging:new_pages", lambda _, size: address_space(size))
