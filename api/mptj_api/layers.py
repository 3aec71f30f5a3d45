"""What a logged step tells of the model's layers. It is part of a report, so all is bounded."""

import re
from typing import Annotated

from pydantic import Field

from mptj_api.wire import Record

MAX_WORST_LAYERS = 3
MAX_NAMED_LAYERS = 16
MAX_NAME_LENGTH = 80
_ALLOWED = "-A-Za-z0-9_."

LayerName = Annotated[str, Field(pattern=rf"^[{_ALLOWED}]{{1,{MAX_NAME_LENGTH}}}$")]
"""A module's name in the model, such as `model.layers.3.mlp.down_proj`."""
Worst = Annotated[
    dict[LayerName, Annotated[float, Field(ge=0)]], Field(max_length=MAX_WORST_LAYERS)
]
_Limit = Annotated[float, Field(gt=0)]


def as_layer_name(name: str) -> str:
    """A model's own code may call its modules anything."""
    return re.sub(f"[^{_ALLOWED}]", "_", name)[-MAX_NAME_LENGTH:]


class LayerFigures(Record):
    """The worst few layers of a logged step, the worst first."""

    activations: Worst = Field(default_factory=dict)
    """The largest magnitude in a block's output. One that is not finite counts as the limit."""
    gradients: Worst = Field(default_factory=dict)
    """The same of that output's gradient, without the loss scale."""
    activation_limit: _Limit = 1
    """The largest finite number of the compute dtype."""
    gradient_limit: _Limit = 1
    """That over the loss scale."""
    underflow: Worst = Field(default_factory=dict)
    """The share of that gradient's non-zero values that are below the normal range."""
    fp8_errors: Worst = Field(default_factory=dict)
    """How far a linear layer's results are from BF16's, as a share of their size."""
    bf16_layers: list[LayerName] = Field(default_factory=list, max_length=MAX_NAMED_LAYERS)
    """The latest of those that `precision.fp8.adaptive` has moved to BF16, oldest first."""
    bf16_layer_count: Annotated[int, Field(ge=0, lt=10**6)] = 0
    """How many it has moved in all."""
