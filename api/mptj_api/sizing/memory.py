"""What fits on a rank's device in one layout: the micro-batch, and the recomputation."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property, partial

from mptj_api.protocol.down import Optimisation, Remedies
from mptj_api.sizing.footprint import Footprint, Rank
from mptj_api.sizing.layout import Layout
from mptj_api.sizing.shape import Attention, Shape
from mptj_api.sizing.state import BYTES, NO_STATE, StateBytes
from mptj_api.spec import Checkpointing, JobSpec, Mode, compute_dtype

USABLE_SHARE = 0.9
"""The share of a device that tensors may take. The rest is CUDA's, NCCL's, or fragmented."""
LOGITS_PER_CHUNK = {"cuda": 2**29, "cpu": 2**24}
"""The most logits that the loss holds at once."""
MAX_PADDING = 0.03
"""The share of a step's rows that the default micro-batch may add as padding."""

_ENOUGH_TOKENS = 4096
"""A shorter pass mostly waits for its weights, which costs more than recomputing does."""


def rows_per_chunk(logits: int, vocabulary: int) -> int:
    """Return the loss's positions at a time: a power of two, which seldom leaves a second shape."""
    return 1 << max((logits // vocabulary).bit_length() - 1, 0)


@dataclass(frozen=True)
class Choice:
    micro_batch_size: int
    checkpointing: Checkpointing
    footprint: Footprint
    fits: bool
    recomputed_blocks: int
    """How many blocks `checkpointing` applies to. The others take the level below."""
    tiled: bool = False
    """Each MLP takes its tokens a part at a time."""
    offloaded_blocks: int = 0
    """How many blocks keep their input in host memory."""
    offloaded_bytes: int = 0


@dataclass(frozen=True)
class Deployment:
    """A job's model in one mode, on some number of workers whose devices have `memory` bytes."""

    spec: JobSpec
    shape: Shape
    mode: Mode
    workers: int
    memory: int
    device: str = "cuda"
    packed: bool = False
    """Whether a row may hold several chats, which must not see each other."""
    without: frozenset[str] = frozenset()
    """Optimisations that are left out."""
    context: int = 1
    expert: int = 1

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.spec, self.workers, context=self.context, expert=self.expert)

    @property
    def compiled(self) -> bool:
        asked = self.spec.training.compile
        wanted = self.device != "cpu" if asked is None else asked
        return wanted and Optimisation.COMPILE not in self.without

    @property
    def attention(self) -> Attention:
        can_flex = self.device != "cpu" and self.compiled
        flex = can_flex and Optimisation.FLEX_ATTENTION not in self.without
        return self.shape.attention(self.spec.data.sequence_length, packed=self.packed, flex=flex)

    @property
    def rows_per_rank(self) -> int:
        return self.layout.rows_per_share(self.spec.training.batch_size)

    def footprint(
        self, rows: int, checkpointing: Checkpointing, blocks: int | None = None
    ) -> Footprint:
        """Return the footprint with the first so many blocks, or all, recomputed at a level."""
        blocks = self.shape.layers if blocks is None else blocks
        return self.rank.footprint(rows, checkpointing, blocks, passes=self._passes(rows))

    def choose(self, remedies: Remedies | None = None) -> Choice:
        """Choose the least recomputation that fits and, with it, the largest micro-batch.

        What the spec or a remedy fixes is kept even if it does not seem to fit: trying is the
        better judge, and running out of memory is recovered from.
        """
        remedies = remedies or Remedies()
        sizes = self._micro_batches(remedies.micro_batch_size)
        level, blocks = self._recomputation(sizes, remedies)
        fitting = (rows for rows in reversed(sizes) if self._fits(rows, level, blocks))
        rows = next(fitting, sizes[0])
        footprint, fits = self.footprint(rows, level, blocks), self._fits(rows, level, blocks)
        return Choice(rows, level, footprint, fits, blocks)

    def squeeze(self, choice: Choice) -> Choice:
        """Make room for very long rows: tile the MLPs, then move blocks' inputs to the host."""
        rows, layers = choice.micro_batch_size, self.shape.layers
        if choice.checkpointing != "full":
            return choice
        rank = replace(self.rank, tiled=self.shape.has_mlps)

        def squeezed(offloaded: int) -> Choice:
            passes = self._passes(rows)
            footprint = rank.footprint(rows, "full", layers, passes=passes, offloaded=offloaded)
            return Choice(
                micro_batch_size=rows,
                checkpointing="full",
                footprint=footprint,
                fits=self._has_room(footprint),
                recomputed_blocks=layers,
                tiled=rank.tiled,
                offloaded_blocks=offloaded,
                offloaded_bytes=offloaded * rank.block_input_bytes(rows),
            )

        most = 0 if self.device == "cpu" else layers
        return squeezed(bisect_left(range(most), True, key=lambda blocks: squeezed(blocks).fits))

    def least_bytes(self, remedies: Remedies) -> int:
        """Return what `choose` and then `squeeze` reserve where nothing fits, at far less cost."""
        rows, layers = self._micro_batches(remedies.micro_batch_size)[0], self.shape.layers
        asked = self.spec.sharding.activation_checkpointing
        if not remedies.full_checkpointing and asked != "full" and (asked != "auto" or layers == 1):
            return self.footprint(rows, *self._recomputation([rows], remedies)).reserved
        rank = replace(self.rank, tiled=self.shape.has_mlps)
        passes, offloaded = self._passes(rows), 0 if self.device == "cpu" else layers
        return rank.footprint(rows, "full", layers, passes=passes, offloaded=offloaded).reserved

    @cached_property
    def rank(self) -> Rank:
        shape, sharding, fp8 = self.shape, self.spec.sharding, self.mode == "fp8"
        heights = (shape.width, shape.query_width, shape.key_width, shape.feed_forward)
        gathers_fp8 = fp8 and Optimisation.FP8_ALL_GATHER not in self.without
        gathers_fp8 &= self.spec.precision.fp8_settings.can_gather_in_fp8
        shards = self.layout.shards
        gathers_fp8 &= shards > 1 and not any(rows % shards for rows in heights)
        return Rank(
            shape=shape,
            length=self.spec.data.sequence_length,
            value_bytes=BYTES[compute_dtype(self.mode)],
            reduce_bytes=BYTES[self.spec.precision.reduce_dtype],
            state=self.state,
            layout=self.layout,
            reshards=sharding.strategy in ("full", "hybrid"),
            compiled=self.compiled,
            attention=self.attention,
            fp8=fp8,
            gathers_fp8=gathers_fp8 and not sharding.cpu_offload,
            loss_rows=rows_per_chunk(LOGITS_PER_CHUNK[self.device], shape.vocabulary),
        )

    def _micro_batches(self, cap: int | None) -> list[int]:
        """The sizes to choose from, rising. A rank's last pass is filled up with padding rows."""
        share, asked = self.rows_per_rank, self.spec.training.micro_batch_size
        most = min(limit for limit in (share, asked, cap) if limit)
        if asked:  # As few passes as that allows, with as little padding as can be.
            return [math.ceil(share / math.ceil(share / most))]
        even = self.spec.training.batch_size % self.layout.data == 0
        allowed = share / (1 - MAX_PADDING) if even else share
        few = range(1, math.isqrt(share) + 2)
        sizes = {*few, *(math.ceil(share / passes) for passes in few)}
        balanced = {math.ceil(share / math.ceil(share / rows)) for rows in sizes if rows <= most}
        return sorted(rows for rows in balanced if math.ceil(share / rows) * rows <= allowed)

    def _recomputation(self, sizes: list[int], remedies: Remedies) -> tuple[Checkpointing, int]:
        """Return the level of recomputation, and how many blocks take it."""
        asked, layers = self.spec.sharding.activation_checkpointing, self.shape.layers
        if remedies.full_checkpointing:
            return "full", layers
        if asked != "auto":
            return asked, 0 if asked == "none" else layers
        # Never the last block: its backward pass comes first, so that would save nothing.
        most = layers - 1
        if most < 1 or self._fits(sizes[0], "none", 0):
            return "none", 0
        enough = max(_ENOUGH_TOKENS / self.rank.stretch, sizes[0])
        rows = max(size for size in sizes if size <= enough)
        level: Checkpointing = "selective" if self._fits(rows, "selective", most) else "full"
        too_few = bisect_left(range(1, most), True, key=partial(self._fits, rows, level))
        return level, too_few + 1

    def _fits(self, rows: int, checkpointing: Checkpointing, blocks: int) -> bool:
        return self._has_room(self.footprint(rows, checkpointing, blocks))

    def _has_room(self, footprint: Footprint) -> bool:
        return footprint.reserved <= USABLE_SHARE * self.memory

    def _passes(self, rows: int) -> int:
        """Return a step's most passes. Unpacked rows of unlike lengths may each have their own."""
        return math.ceil(self.rows_per_rank / (rows if self.spec.data.packing else 1))

    @property
    def state(self) -> StateBytes:
        """The state that is on a rank's device."""
        if self.spec.sharding.cpu_offload and self.device != "cpu":
            return NO_STATE
        return StateBytes.of(self.shape, self.mode, self.layout.shards)
