"""A rank's place in the round's layout: which rows of a batch, and of a weight, are its own."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mptj_api.sizing.layout import Layout
from mptj_trainer.ranks.world import World
from mptj_trainer.stores.tensor_files import shard_rows


@dataclass(frozen=True)
class Axis:
    """One of `size` parts into which ranks divide something."""

    index: int
    size: int

    def deal(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return this part's rows, when all rows are dealt out in turn."""
        return rows[self.index :: self.size]

    def shifted(self, places: int) -> Self:
        return type(self)((self.index + places) % self.size, self.size)


@dataclass(frozen=True)
class Mesh:
    """Turns a rank's number into its place on each axis."""

    world: World
    layout: Layout

    @property
    def batch(self) -> Axis:
        return Axis(self.world.rank, self.layout.ranks)

    @property
    def weights(self) -> Axis:
        return Axis(self.world.rank % self.layout.shards, self.layout.shards)

    @property
    def in_first_replica(self) -> bool:
        return self.world.rank < self.layout.shards

    def own_rows(self, rows: int) -> range:
        """Return the rows that this rank holds of a weight with so many."""
        return shard_rows(rows, self.weights.index, self.weights.size)

    def make_device_mesh(self) -> DeviceMesh:
        """Make FSDP's process groups. All ranks call this, once."""
        world, layout = self.world, self.layout
        if layout.replicas == 1:
            return init_device_mesh(world.device.type, (layout.shards,))
        sizes, names = (layout.replicas, layout.shards), ("replicate", "shard")
        mesh = init_device_mesh(world.device.type, sizes, mesh_dim_names=names)
        # These groups would otherwise time out on torch's default, not on the job's.
        for name in names:
            distributed_c10d._set_pg_timeout(world.timeout, mesh.get_group(name))
        return mesh
