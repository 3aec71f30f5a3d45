"""`spec.model`."""

from typing import Annotated, Any

from pydantic import Field

from mptj_api import uris
from mptj_api.spec.base import MAX_URI_LENGTH, Part, exactly_one
from mptj_api.spec.presets import Preset

ModelUri = Annotated[
    str, Field(max_length=MAX_URI_LENGTH, pattern=uris.pattern("hf", "pvc", "s3", "gs"))
]


class ModelSpec(Part):
    """The model to train."""

    uri: ModelUri | None = None
    """A transformers causal language model to start from: `hf://owner/name`, with `@revision` if
    you like, or a folder."""
    preset: Preset | None = None
    """A Llama shape to train from new weights."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Overrides of the transformers config, such as `num_hidden_layers`."""
    tokenizer: ModelUri | None = None
    """`bytes`, or the URI of a tokenizer, which also sets a preset's vocabulary. Default: the
    model's own, and `bytes` for a preset."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model or tokenizer."""

    rules = (exactly_one("preset", "uri"),)
