"""The base of every record that one release writes and another may read."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)
from pydantic.alias_generators import to_camel


def by_path(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested fields in one dictionary, under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        path = prefix + name
        flat |= by_path(value, f"{path}.") if isinstance(value, dict) else {path: value}
    return flat


def finite(number: float | None) -> float | None:
    """Records refuse NaN and the infinities, so such a figure is left out."""
    return number if number is not None and math.isfinite(number) else None


class Record(BaseModel):
    """Immutable, camelCase on the wire, and blind to fields that a later release adds."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        allow_inf_nan=False,
        extra="ignore",
        frozen=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        validate_by_name=True,
    )

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)

    def but(self, **changes: Any) -> Self:
        """A copy with some fields changed. mypy checks them, through scripts/mypy_records.py."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}")
        return self.model_copy(update=changes)


class OpenRecord(Record):
    """A record with a field whose enum later releases add to. That enum has a member `UNKNOWN`.

    The first release refuses a whole record for one value that it does not know. So a later value
    is written to a second field, such as `laterReason`, and its nearest older one to the first.
    """

    open_field: ClassVar[str]
    stand_ins: ClassVar[Mapping[Any, StrEnum]]
    """For each value that the first release lacks, the one that it is sent."""

    @classmethod
    def _later_field(cls) -> str:
        return to_camel(f"later_{cls.open_field}")

    @model_validator(mode="before")
    @classmethod
    def _read_the_best_known(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and isinstance(fields.get(cls.open_field), str)):
            return fields
        values: Any = cls.model_fields[cls.open_field].annotation
        given = fields.get(cls._later_field()), fields[cls.open_field]
        known = next((value for value in given if value in list(values)), values.UNKNOWN)
        return fields | {cls.open_field: known}

    @model_serializer(mode="wrap")
    def _write_for_all_releases(self, write: SerializerFunctionWrapHandler) -> Any:
        fields, value = write(self), getattr(self, self.open_field)
        if value in self.stand_ins:
            fields |= {
                self.open_field: self.stand_ins[value].value,
                self._later_field(): str(value),
            }
        return fields
