"""How a run's model was built. Its checkpoints say so, and it is built that way for good."""

from typing import Any

from pydantic import Field, field_serializer, field_validator

from mptj_api.wire import Record


class ModelBuild(Record):
    rules: int = Field(default=2, alias="firstRelease")
    """The version of the rules that build the model. Version 1 ignores some overrides, grows no
    embedding, keeps nothing in FP32 and balances no experts. Stored: true for 1, false for 2."""
    own_head: bool = False
    """The config ties the head to the embedding, but the files hold another head."""
    plain_files: bool = False
    """The files hold the model's tensors by their own names, and no others."""

    @field_validator("rules", mode="before")
    @classmethod
    def _from_stored(cls, stored: Any) -> Any:
        return (1 if stored else 2) if isinstance(stored, bool) else stored

    @field_serializer("rules")
    def _to_stored(self, rules: int) -> bool:
        return rules == 1


PLAIN_BUILD = ModelBuild()
FIRST_RELEASE_BUILD = ModelBuild(rules=1)
