"""What a logged step tells of the model's layers. It is part of a report, so all is bounded."""

from typing import Annotated

from pydantic import Field

from mptj_api.wire import Record

MAX_NAMED_LAYERS = 16
MAX_NAME_LENGTH = 80

LayerName = Annotated[str, Field(pattern=rf"^[-A-Za-z0-9_.]{{1,{MAX_NAME_LENGTH}}}$")]
"""A module's name in the model, such as `model.layers.3.mlp.down_proj`."""


class LayerFigures(Record):
    """The worst few layers of a logged step."""

    bf16_layers: list[LayerName] = Field(default_factory=list, max_length=MAX_NAMED_LAYERS)
    """The latest of those that `precision.fp8.adaptive` has moved to BF16, oldest first."""
    bf16_layer_count: Annotated[int, Field(ge=0, lt=10**6)] = 0
    """How many it has moved in all."""
