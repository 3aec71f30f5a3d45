"""The bytes on one device at each stage of a step, and so at its peak.

Weights, gradients and optimizer state are exact. The rest is counted for a Llama-style block, as
FSDP and the compiler really hold it; for other blocks it is an estimate.
"""

from dataclasses import dataclass
from functools import cached_property

from mptj_api.sizing.layout import HeadShare, Layout
from mptj_api.sizing.shape import Attention, Shape
from mptj_api.sizing.state import FP32, StateBytes
from mptj_api.spec import Checkpointing

MLP_TILES = 8
"""The parts in which a tiled MLP takes its tokens."""

_INDEX = 8
_IMBALANCE = 0.5
"""Room is kept for a rank's experts to get this much more than an even share of the tokens."""


def lighter(level: Checkpointing) -> Checkpointing:
    """Return the level of the other blocks, where only the first few recompute at `level`."""
    return "selective" if level == "full" else "none"


@dataclass(frozen=True)
class Footprint:
    """Bytes on one device."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    """What is saved for the backward pass."""
    working: int
    """Gathered weights, gradients before their reduction, logits, and a recomputed block."""
    absent: int
    """Gradients that are not yet there at the peak, or activations that are gone by then."""
    headroom: int
    """Memory that only the collectives' streams can use, even while it is free, and room for
    experts that get more than their share of the tokens."""

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> int:
        return self.state + self.activations + self.working - self.absent

    @property
    def reserved(self) -> int:
        return self.total + self.headroom


@dataclass(frozen=True)
class Rank:
    """How one rank holds and runs a model."""

    shape: Shape
    length: int
    value_bytes: int
    """The bytes of one value in the compute dtype."""
    reduce_bytes: int
    state: StateBytes
    """The state that is on the device."""
    layout: Layout
    reshards: bool
    compiled: bool
    attention: Attention
    fp8: bool
    gathers_fp8: bool
    loss_rows: int
    """The most positions that the loss takes at once."""
    tiled: bool = False

    def footprint(
        self, rows: int, level: Checkpointing, blocks: int, *, passes: int, offloaded: int = 0
    ) -> Footprint:
        """Return the footprint of a step of `passes`, with `blocks` recomputed at `level`.

        The first `offloaded` blocks keep their input on the host.
        """
        shape, size, tokens = self.shape, self.value_bytes, rows * self.stretch
        rest = shape.layers - blocks
        kept = blocks * self._kept(level) + rest * self._kept(lighter(level))
        final_norm = tokens * (FP32 + 2 * size) * shape.width
        activations = tokens * kept + final_norm
        activations -= max(offloaded - 1, 0) * self.block_input_bytes(rows)
        first, last = level, lighter(level) if rest else level
        is_first_sum = passes == 1 and not self._adds_in_place
        gradients_to_come = self.state.gradients if is_first_sum else 0
        casts = self._adds_in_place and self.layout.ranks > 1 and self.reduce_bytes < FP32
        cast = self.reduce_bytes * shape.trained if casts else 0
        # A tied head's gradient waits for the end of the pass. Another's is reduced at once, and
        # FSDP holds the copy that it sends until that of the last block takes its place.
        head = shape.embedding if shape.trained_outside_blocks else 0
        waiting = size * head if shape.tied else 0
        larger = 0 if shape.tied or self._adds_in_place else head - self._trained_in_block
        sending = self.reduce_bytes * max(larger, 0)
        # Each stage has its working memory, and lacks some gradients or activations.
        freed_by_first = activations - tokens * self._kept(first)
        stages = (
            (self._loss(tokens), gradients_to_come, 0),
            (self._reducing(0 if shape.tied else head), gradients_to_come, 0),
            (waiting + sending + self._backward(tokens, last), gradients_to_come, final_norm),
            (waiting + self._backward(tokens, first), 0, freed_by_first),
            (self._reducing(head), 0, activations),
        )
        working, to_come, freed = max(stages, key=lambda stage: stage[0] - sum(stage[1:]))
        absent = to_come + freed
        received = size * (shape.outside_blocks + self._block) if self.layout.shards > 1 else 0
        # Gradients are made on another stream, which can't use what activations have freed.
        with_all_gradients = max(stage[0] - stage[2] for stage in stages)
        apart = with_all_gradients - (working - absent) if self.layout.shards > 1 else 0
        return Footprint(
            weights=self.state.masters + self.state.frozen,
            gradients=self.state.gradients,
            optimizer=self.state.optimizer,
            activations=activations,
            working=working + self._gathered() + cast,
            absent=absent,
            headroom=received + apart + round(_IMBALANCE * tokens * self._visiting_tokens()),
        )

    @property
    def stretch(self) -> int:
        """The tokens that this rank has of each row."""
        return self.layout.stretch(self.length)

    @property
    def query_width(self) -> int:
        """The width of the queries in attention, as the ranks of a split row have them in all."""
        return self.layout.context * self._heads.queries * self._head_size

    @property
    def key_width(self) -> int:
        return self.layout.context * self._heads.keys * self._head_size

    @property
    def dense_block_bytes(self) -> int:
        """The gathered bytes of a block, without its routed experts."""
        shape = self.shape
        dense = shape.block - shape.stacked // shape.layers
        if self.gathers_fp8:
            return dense + (shape.in_bf16.parameters // shape.layers if shape.in_bf16 else 0)
        return dense * self.value_bytes

    def block_input_bytes(self, rows: int) -> int:
        return rows * self.stretch * self.shape.width * self.value_bytes

    @property
    def _head_size(self) -> int:
        return max(self.shape.query_width // self.shape.heads, 1)

    @cached_property
    def _heads(self) -> HeadShare:
        keys = max(self.shape.key_width // self._head_size, 1)
        return HeadShare.of(self.shape.heads, keys, self.layout.context)

    @property
    def _own_experts(self) -> int:
        """The parameters of the routed experts that this rank runs in a block."""
        return self.shape.stacked_in_block(self.layout.shards) // self.layout.expert

    @property
    def _block(self) -> int:
        """The parameters that this rank gathers for a block."""
        return self.shape.block - self.shape.stacked // self.shape.layers + self._own_experts

    @property
    def _trained_in_block(self) -> int:
        return self.shape.trained_in_block if self.shape.lora else self._block

    @property
    def _inner(self) -> int:
        """The inner width that a block holds for each token, outside of spread experts."""
        shape = self.shape
        inner = shape.unrouted_feed_forward // (MLP_TILES if self.tiled else 1)
        return inner + (shape.routed_feed_forward if self.layout.expert == 1 else 0)

    @property
    def _routed_width(self) -> int:
        return self.shape.routed_width if self.layout.expert == 1 else 0

    @property
    def _adds_in_place(self) -> bool:
        """A rank with the whole model on its device has lasting gradients, and no copy to send."""
        return self.layout.shards == 1 and self.state.masters > 0

    def _kept(self, level: Checkpointing) -> int:
        """What one block keeps for the backward pass, for each token."""
        shape, size, inner = self.shape, self.value_bytes, self._inner
        if level == "full":
            return size * shape.width + self._routing()
        # The compiler keeps no FP32 copies in norms, no activation function's output, and no
        # product that the backward pass has no use for. Nor, in FP8, the inputs of products.
        lean = level == "selective" or (self.compiled and self.fp8)
        if self.compiled:
            widths = shape.norms + (0 if lean else 2)
            outside = size * (widths * shape.width + (2 if lean else 3) * inner)
        elif lean:
            outside = size * (3 * shape.width + 2 * inner)
        else:
            outside = shape.norms * (FP32 + 2 * size) * shape.width + 4 * size * inner
        # The experts' results; their inputs, unless recomputed; and, uncompiled, results twice.
        copies = 1 if level == "selective" else 2 if self.compiled else 3
        outside += size * copies * self._routed_width + self._routing()
        inside = 2 * size * (self.query_width + self.key_width)
        if context := self.layout.context - 1:
            inside += round(shape.whole_row_share * context * (inside + size * shape.width))
        if level == "selective":
            return outside + inside
        if shape.norms_heads:
            per_value = size if self.compiled else FP32 + size
            inside += per_value * (shape.query_width + shape.key_width)
        if context:  # Attention's output, by heads and again by tokens.
            inside += size * shape.query_width
        if lora := shape.lora:  # A frozen layer keeps no input. Its pair does, and dropout's mask.
            outside -= 0 if lean else size * (2 * shape.width + inner)
            outside += (size + lora.has_dropout) * lora.inputs // shape.layers
        elif lean and shape.in_bf16:
            outside += size * shape.in_bf16.inputs // shape.layers
        return outside + inside + self._attention_extras()

    def _routing(self) -> int:
        """A token's scores and, for each choice, its weight, its expert and its sorted place."""
        if (experts := self.shape.experts) is None:
            return 0
        scores = experts.count * experts.blocks / self.shape.layers
        return round(FP32 * scores + (FP32 + 3 * _INDEX) * self.shape.choices)

    def _visiting_tokens(self) -> int:
        """What spread experts hold in their backward pass, for each token of this rank."""
        shape = self.shape
        if self.layout.expert == 1 or shape.experts is None:
            return 0
        values = 6 * shape.routed_width + 5 * shape.routed_feed_forward
        return round(self.value_bytes * values * shape.experts.busiest(self.layout))

    def _attention_extras(self) -> int:
        """What attention keeps for each token, besides queries, keys, values and its output."""
        size = self.value_bytes
        repeated = 2 * size * (self.query_width - self.key_width)
        match self.attention:
            case "eager":
                per_score = 2 * size + (0 if self.compiled else FP32)
                return repeated + per_score * self._scores
            case "masked":
                return repeated + size * self.length * self.layout.context
            case "causal" if size == FP32:
                return repeated
        return 0

    @property
    def _scores(self) -> int:
        """The scores of attention, for each token."""
        return self.layout.context * self._heads.queries * self.length

    def _gathered(self) -> int:
        shape, size = self.shape, self.value_bytes
        whole = 1 if self.reshards else shape.layers
        if self._adds_in_place:  # FSDP then has only the weights that it must cast.
            cast = shape.trained_outside_blocks + whole * shape.trained_in_block
            return size * cast if size < FP32 else 0
        block = self.dense_block_bytes + size * self._own_experts
        arriving = 1 if self.layout.shards > 1 else 0
        return size * shape.outside_blocks + (whole + arriving) * block

    def _loss(self, tokens: int) -> int:
        shape, size = self.shape, self.value_bytes
        # Uncompiled: the logits, a copy in FP32 if they are narrower, and the log-probabilities.
        per_logit = 2 * size if self.compiled else 2 * FP32 + (size if size < FP32 else 0)
        logits = per_logit * min(tokens, self.loss_rows) * shape.vocabulary
        copy = size if shape.lora and shape.lora.trains_markers else 0
        if not (shape.trained_outside_blocks or copy):
            return logits
        summed = FP32 if tokens > self.loss_rows else 0
        return (copy + size + summed) * shape.embedding + max(logits, size * shape.embedding)

    def _backward(self, tokens: int, level: Checkpointing) -> int:
        """The working memory of one block's backward pass."""
        shape, size = self.shape, self.value_bytes
        recomputed = self._kept("none") - self._kept(level)
        scratch = size * (shape.width + self._routed_width + 2 * self._inner)
        scratch += self._visiting_tokens()
        if self.layout.context > 1:  # Heads are held twice while they travel.
            scratch += size * (self.query_width + 2 * self.key_width)
        if self.attention == "eager":
            scratch += (size if self.compiled else 2 * FP32) * self._scores
        return tokens * (recomputed + scratch) + self._reducing(self._trained_in_block)

    def _reducing(self, parameters: int) -> int:
        """Return the bytes of gradients, a flat copy to send, and this rank's part of the sum."""
        sent = 0 if self._adds_in_place else self.reduce_bytes * parameters
        return self.value_bytes * parameters + sent + sent // self.layout.shards
