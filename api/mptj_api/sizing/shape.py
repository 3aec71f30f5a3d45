"""The sizes of a decoder that memory and FLOPs depend on, and the attention that it gets."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

from mptj_api.sizing.layout import Layout

Attention = Literal["causal", "masked", "flex", "eager"]
"""A fused kernel with no mask, or with a dense one; FlexAttention; or every score in memory."""

FLEX_HEAD_SIZES = range(16, 257, 8)


@dataclass(frozen=True)
class LoraShape:
    parameters: int
    inputs: int
    """For each token, the values that its pairs keep for the backward pass, in all blocks."""
    has_dropout: bool
    trains_embeddings: bool
    trains_markers: bool = False
    """Some rows of the embedding and the head train. A pass then copies each matrix to add those
    rows, and takes the gradient of the whole copy."""


@dataclass(frozen=True)
class Bf16Shape:
    """The blocks' linear layers that stay in BF16 while the others run in FP8."""

    parameters: int
    inputs: int
    """For each token, the values that go into them, in all blocks."""


@dataclass(frozen=True)
class ExpertShape:
    """The experts that tokens are routed to."""

    blocks: int
    """The blocks that have such experts."""
    count: int
    """The experts in each of those blocks."""
    per_token: int
    each: int
    """The parameters of one expert."""
    unrouted: int
    """The inner widths of shared experts and of dense layers, on average over all blocks."""
    spreads: bool
    """Whether ranks can split a block's experts."""

    def busiest(self, layout: Layout) -> float:
        """Return the experts of the rank that runs the most, as a multiple of an even share."""
        held = math.ceil(self.count / layout.shards)
        run = held * math.ceil(math.ceil(self.count / held) / layout.expert)
        return min(run, self.count) * layout.expert / self.count


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    query_width: int
    key_width: int
    feed_forward: int
    vocabulary: int
    tied: bool
    parameters: int
    heads: int = 1
    window: int | None = None
    """How far back some layers attend."""
    norms: int = 2
    """The norms in a block that span its whole width."""
    norms_heads: bool = False
    """Whether queries and keys pass through norms too."""
    has_sdpa: bool = True
    """False where torch's fused kernels lack something, such as Gemma 2's cap on scores."""
    has_flex: bool = True
    lora: LoraShape | None = None
    in_bf16: Bf16Shape | None = None
    experts: ExpertShape | None = None
    splits_rows: bool = True
    """Whether ranks can split a row's tokens."""
    whole_row_share: float = 0
    """The share of the blocks with a layer that needs the whole row, such as a convolution."""
    has_mlps: bool = True
    """Whether each block has a dense MLP, which can take its tokens a part at a time."""

    @classmethod
    def of(cls, config: dict[str, Any], parameters: int | None = None) -> Self:
        """Read a transformers config. Without a count of parameters, that of a Llama is taken."""
        layers, width = int(config["num_hidden_layers"]), int(config["hidden_size"])
        heads = int(config.get("num_attention_heads") or 1)
        head = int(config.get("head_dim") or width // heads)
        query, key = heads * head, int(config.get("num_key_value_heads") or heads) * head
        feed_forward = int(config.get("intermediate_size") or 4 * width)
        vocabulary, tied = int(config["vocab_size"]), bool(config.get("tie_word_embeddings"))
        block = width * (2 * query + 2 * key + 3 * feed_forward + 2)
        llama = layers * block + width + vocabulary * width * (1 if tied else 2)
        return cls(
            layers=layers,
            width=width,
            query_width=query,
            key_width=key,
            feed_forward=feed_forward,
            vocabulary=vocabulary,
            tied=tied,
            parameters=parameters or llama,
            heads=heads,
            window=config.get("sliding_window"),
            has_flex=head in FLEX_HEAD_SIZES and not config.get("attention_dropout"),
        )

    @property
    def unrouted_feed_forward(self) -> int:
        """The inner width that every token passes through in a block."""
        return self.experts.unrouted if self.experts else self.feed_forward

    @property
    def choices(self) -> float:
        """The experts that get a copy of a token, on average over all blocks."""
        return self.experts.per_token * self.experts.blocks / self.layers if self.experts else 0

    @property
    def routed_feed_forward(self) -> int:
        """The inner widths of a token's experts in a block, as if each were a gated MLP."""
        return round(self.choices * self.experts.each / (3 * self.width)) if self.experts else 0

    @property
    def routed_width(self) -> int:
        """The values in a block's copies of one token for its experts."""
        return round(self.choices * self.width)

    @property
    def spread_experts(self) -> int:
        """The most ranks that can usefully split a block's experts."""
        return self.experts.count if self.experts and self.experts.spreads else 1

    @property
    def stacked(self) -> int:
        """The parameters of all routed experts."""
        return self.experts.blocks * self.experts.count * self.experts.each if self.experts else 0

    def stacked_in_block(self, shards: int) -> int:
        """Return a block's routed parameters, with the padding that gives all shards as many."""
        if (experts := self.experts) is None:
            return 0
        count = shards * math.ceil(experts.count / shards) if experts.spreads else experts.count
        return experts.blocks * count * experts.each // self.layers

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.width

    @property
    def outside_blocks(self) -> int:
        """The parameters of the embedding and the output layer."""
        return self.embedding * (1 if self.tied else 2)

    @property
    def block(self) -> int:
        """The parameters of one block."""
        return (self.parameters - self.outside_blocks) // self.layers

    @property
    def trained_in_block(self) -> int:
        return self.lora.parameters // self.layers if self.lora else self.block

    @property
    def trained_outside_blocks(self) -> int:
        return self.outside_blocks if not self.lora or self.lora.trains_embeddings else 0

    @property
    def trained(self) -> int:
        """The parameters that have a master copy, a gradient and moments."""
        return self.lora.parameters + self.trained_outside_blocks if self.lora else self.parameters

    @property
    def frozen(self) -> int:
        return self.parameters - self.trained_outside_blocks if self.lora else 0

    @property
    def multiplied(self) -> int:
        """The parameters that a token is multiplied by. An untied embedding is only looked up."""
        chosen = round(self.choices * self.layers * self.experts.each) if self.experts else 0
        return self.parameters - self.stacked + chosen - (0 if self.tied else self.embedding)

    def flops_per_token(self, sequence_length: int) -> int:
        """Count both passes' FLOPs."""
        products = 6 * self.multiplied
        if self.lora:  # A frozen weight takes two of the three products.
            head = self.embedding if self.lora.trains_embeddings or self.lora.trains_markers else 0
            products = 4 * self.multiplied + 2 * head + 6 * self.lora.parameters
        return products + self.attention_flops(sequence_length)

    def attention_flops(self, sequence_length: int) -> int:
        return 12 * self.layers * self.query_width * sequence_length

    def attention(self, length: int, *, packed: bool, flex: bool) -> Attention:
        """Return the leanest attention that serves. `flex` says if FlexAttention may be used."""
        if self.has_sdpa and not packed and (self.window is None or self.window >= length):
            return "causal"
        if flex and self.has_flex:
            return "flex"
        return "masked" if self.has_sdpa else "eager"
