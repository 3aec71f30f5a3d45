"""An estimate of a step's time, from its arithmetic and its traffic, by which layouts are compared.

Only the ratios of the speeds below matter. They are round figures for H100s with NVLink and a
200 Gb/s port each, and the same for every card, so that `mptj plan` and all ranks choose alike.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mptj_api.sizing.footprint import Rank
from mptj_api.sizing.memory import Choice, Deployment


class _Speeds(NamedTuple):
    flops: float
    within_worker: float
    """Bytes a second, for each rank. So are the next two."""
    between_workers: float
    to_host: float
    exchange_seconds: float
    """The cost of one exchange inside a block, apart from its bytes."""


_SPEEDS = {
    "cuda": _Speeds(400e12, 200e9, 25e9, 20e9, exchange_seconds=1e-4),
    "cpu": _Speeds(50e9, 1e9, 0.5e9, 5e9, exchange_seconds=2e-3),
}
_SELECTIVE_SHARE = 0.15
"""The share of a forward pass's time that selective recomputation takes again."""


@dataclass(frozen=True)
class Traffic:
    """The bytes that some collectives send."""

    of_rank: float = 0
    """By each rank, to any other."""
    of_worker: float = 0
    """By each worker, to other workers."""

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.of_rank + other.of_rank, self.of_worker + other.of_worker)


def step_traffic(deployment: Deployment, choice: Choice) -> Traffic:
    step = _Step(deployment, choice)
    return step.weights() + step.tokens()


def step_seconds(deployment: Deployment, choice: Choice) -> float:
    """Return the estimated time. Weights travel beside the arithmetic, and tokens hold it up."""
    step, speeds = _Step(deployment, choice), _SPEEDS[deployment.device]
    between = speeds.between_workers * deployment.spec.gpus_per_worker

    def seconds(traffic: Traffic) -> float:
        return max(traffic.of_rank / speeds.within_worker, traffic.of_worker / between)

    computing = max(step.flops() / speeds.flops, seconds(step.weights()))
    exchanging = seconds(step.tokens()) + step.exchanges() * speeds.exchange_seconds
    offloading = 2 * step.passes * choice.offloaded_bytes / speeds.to_host
    return computing + exchanging + offloading


def pass_seconds(deployment: Deployment, choice: Choice) -> float:
    return step_seconds(deployment, choice) / _Step(deployment, choice).passes


class _Step:
    """One step on one rank, padding included."""

    def __init__(self, deployment: Deployment, choice: Choice) -> None:
        self._rank: Rank = deployment.rank
        self._spec, self._shape, self._layout = deployment.spec, deployment.shape, deployment.layout
        self._choice = choice
        self.passes = math.ceil(deployment.rows_per_rank / choice.micro_batch_size)
        self._tokens = self.passes * choice.micro_batch_size * self._rank.stretch
        some = choice.recomputed_blocks / self._shape.layers
        self._in_full, self._selectively = {
            "full": (some, 1 - some),
            "selective": (0.0, some),
            "none": (0.0, 0.0),
        }[choice.checkpointing]

    def flops(self) -> float:
        shape, layout, length = self._shape, self._layout, self._rank.length
        again = self._in_full + _SELECTIVE_SHARE * self._selectively
        attention = shape.attention_flops(length)
        products = shape.flops_per_token(length) - attention
        flops = products + again * 2 * shape.multiplied
        flops += attention * (1 + again / 3) * self._rank.query_width / shape.query_width
        if self._choice.tiled:
            flops += 2 * shape.layers * 3 * shape.width * shape.feed_forward
        mixers = shape.whole_row_share * shape.layers * 4 * shape.width**2
        flops += (layout.context - 1) * 6 * mixers
        if layout.expert > 1 and (experts := shape.experts):  # They are always recomputed.
            used = experts.blocks * experts.per_token * experts.each
            flops += (8 * experts.busiest(layout) - 6 - 2 * again) * used
        return self._tokens * flops

    def weights(self) -> Traffic:
        """Return FSDP's traffic: gathered weights, and summed gradients."""
        shape, layout, rank = self._shape, self._layout, self._rank
        gathers = 1.0
        if rank.reshards:  # For each direction of each pass, but the last block is kept.
            gathers = self.passes * (2 - 1 / shape.layers)
        reduced = 0 if shape.lora else self.passes * rank.reduce_bytes
        stacked = shape.layers * shape.stacked_in_block(layout.shards) / layout.expert
        outside = rank.value_bytes * shape.outside_blocks
        others = outside + gathers * shape.layers * rank.dense_block_bytes
        dense_trained = shape.trained - (0 if shape.lora else shape.stacked)
        others += self.passes * rank.reduce_bytes * dense_trained
        of_experts = stacked * (gathers * rank.value_bytes + reduced)
        return (
            self._ring(others, layout.shards, stride=1)
            + self._ring(of_experts, layout.shards // layout.expert, stride=layout.expert)
            + self._ring(
                2 * rank.reduce_bytes * shape.trained / layout.shards,
                layout.replicas,
                stride=layout.shards,
            )
        )

    def tokens(self) -> Traffic:
        """Return the traffic inside the blocks: heads around attention, and tokens to experts."""
        shape, layout, rank = self._shape, self._layout, self._rank
        values = self._tokens * shape.layers * rank.value_bytes
        heads = 2 * (rank.query_width + rank.key_width) * self._runs
        # The backward pass sends tokens and their gradients out, and gradients back.
        routed = 5 * shape.routed_width
        return self._all_to_all(values * heads, layout.context) + self._all_to_all(
            values * routed, layout.expert
        )

    def exchanges(self) -> float:
        in_block = 2 * self._runs * (self._layout.context > 1) + 10 * (self._layout.expert > 1)
        return self.passes * self._shape.layers * in_block

    @property
    def _runs(self) -> float:
        """How often a pass exchanges a block's heads: forward, backward, and to recompute."""
        return 2 + self._in_full + self._selectively

    def _ring(self, size: float, ranks: int, *, stride: int) -> Traffic:
        """Return the traffic of gathering or scattering `size` bytes in each group of `ranks`."""
        gpus, sent = self._spec.gpus_per_worker, size * (ranks - 1) / ranks
        spans_workers = gpus % (ranks * stride)
        return Traffic(sent, sent * min(stride, gpus) if spans_workers else 0)

    def _all_to_all(self, size: float, ranks: int) -> Traffic:
        gpus = self._spec.gpus_per_worker
        return Traffic(size * (1 - 1 / ranks), gpus * size * (1 - math.gcd(ranks, gpus) / ranks))
