"""A rank's place in the round's layout: its rows of a batch, its tokens and its weights."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch.distributed as dist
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


@dataclass(frozen=True)
class Mesh:
    """Turns a rank's number into its place on each axis."""

    world: World
    layout: Layout
    shift: int = 0
    """In a replay, each rank takes the work of the rank so many places after it."""

    @property
    def role(self) -> int:
        """The rank whose rows, tokens and experts this rank takes."""
        return self.layout.moved(self.world.rank, self.shift)

    @property
    def batch(self) -> Axis:
        return Axis(self.role // self.layout.context, self.layout.data)

    @property
    def context(self) -> Axis:
        return Axis(self.role % self.layout.context, self.layout.context)

    @property
    def weights(self) -> Axis:
        return Axis(self.world.rank % self.layout.shards, self.layout.shards)

    @property
    def in_first_replica(self) -> bool:
        return self.world.rank < self.layout.shards

    def own_rows(self, rows: int) -> range:
        """Return the rows that this rank holds of a weight with so many."""
        return shard_rows(rows, self.weights.index, self.weights.size)

    def shifted(self, places: int) -> Self:
        return replace(self, shift=places)

    def make_device_mesh(self) -> DeviceMesh:
        """Make FSDP's process groups. All ranks call this, once, and so each method below."""
        if self.layout.replicas == 1:
            return init_device_mesh(self.world.device.type, (self.layout.shards,))
        return self._device_mesh(replicate=self.layout.replicas, shard=self.layout.shards)

    def places(self, width: int) -> list[int]:
        """Return the place that each rank of a group plays, or none if each plays its own."""
        places = [self.layout.moved(place, self.shift) % width for place in range(width)]
        return [] if places == sorted(places) else places

    def make_neighbours(self, width: int) -> dist.ProcessGroup:
        # A group of its own even for all ranks, or exchanges would queue behind FSDP's gathers.
        group: dist.ProcessGroup
        group, _ = dist.new_subgroups(width, timeout=self.world.timeout)
        return group

    def make_expert_mesh(self) -> DeviceMesh:
        """Make the mesh in whose dimension `pool` the experts' weights are gathered."""
        layout = self.layout
        replicas = {"replicate": layout.replicas} if layout.replicas > 1 else {}
        return self._device_mesh(
            **replicas, pool=layout.shards // layout.expert, tokens=layout.expert
        )

    def _device_mesh(self, **sizes: int) -> DeviceMesh:
        world = self.world
        mesh = init_device_mesh(world.device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))
        # These groups would otherwise time out on torch's default, not on the job's.
        for name in sizes:
            distributed_c10d._set_pg_timeout(world.timeout, mesh.get_group(name))
        return mesh
