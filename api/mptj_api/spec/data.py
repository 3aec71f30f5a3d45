"""`spec.data`."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic.alias_generators import to_camel

from mptj_api import uris
from mptj_api.spec.base import MAX_URI_LENGTH, Name, Part, Rule

FolderUri = Annotated[
    str, Field(max_length=MAX_URI_LENGTH, pattern=uris.pattern("pvc", "s3", "gs"))
]


class DataSource(Part):
    """Some files of data."""

    uri: str = Field(
        max_length=MAX_URI_LENGTH, pattern=uris.pattern("pvc", "s3", "gs", "hf", "sample")
    )
    """A file, a folder or a glob. `sample://python-docs` is text that ships with Python."""
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][-A-Za-z0-9_.]{0,31}$")
    """The source's name. Evaluation reports a separate loss for each name."""
    weight: float | None = Field(default=None, gt=0, le=1e15)
    """The source's relative share of the training rows. Give a weight to every training source or
    to none. Default: all rows are equally likely."""


def _not_ignored(field: str) -> Rule:
    name = to_camel(field)

    def holds(data: "DataSpec") -> bool:
        return (getattr(data, field) or "").lower() not in map(str.lower, data.ignore_fields)

    return Rule(
        f"remove from ignoreFields the field that {name} names",
        f"!has(self.{name}) || "
        f"self.ignoreFields.all(f, f.lowerAscii() != self.{name}.lowerAscii())",
        holds,
    )


class DataSpec(Part):
    """The data to train and evaluate on."""

    train: list[DataSource] = Field(min_length=1, max_length=256)
    """Training sources. Their list of files is fixed when the run first starts."""
    eval: list[DataSource] = Field(default_factory=list, max_length=256)
    """Evaluation sources, each with a `uri` and an optional `name`. A `weight` is refused."""
    eval_fraction: float | None = Field(default=None, gt=0, lt=1)
    """The share of the training data to hold out for evaluation, in whole documents, in place of
    `eval`."""
    max_eval_rows: int = Field(default=4096, ge=1, le=2**31 - 1)
    """The most rows to evaluate for each name. They are spread evenly over the data."""
    sequence_length: int = Field(default=1024, ge=2, le=2**24)
    """Tokens in a row."""
    format: Literal["auto", "text", "chat", "tokens"] = "auto"
    """What the records hold. `auto` detects the format from their fields."""
    text_field: Name | None = None
    """The field or column that holds the text. Default: `text`."""
    prompt_field: Name | None = None
    """The field or column that holds the prompt. Set it together with `responseField`."""
    response_field: Name | None = None
    """The field or column that holds the reply."""
    verdict_field: Name | None = None
    """The field that rates a record or a reply. Anything rated false, 0, negative, `no` or `bad` is
    not trained on. A rating scale with no negative side is refused."""
    ignore_fields: list[Name] = Field(default_factory=list, max_length=64)
    """Fields of records or messages to treat as absent, such as a class `label`. The list can't
    include the `textField`, `promptField`, `responseField` or `verdictField`."""
    max_dropped_ratio: float = Field(default=0.25, ge=0, le=1)
    """Refuse the job if a source loses more than this share of its records, trained tokens or
    bytes. A later job of the same run may raise the limit."""
    token_dtype: Literal["uint16", "uint32"] | None = None
    """The type of the token ids in `.bin` files that have no header or index."""
    packing: bool = True
    """Fill each row with several documents or chats, rather than with padding."""
    chat_template: str | None = Field(default=None, min_length=1, max_length=65_536)
    """A Jinja chat template. Default: the tokenizer's template."""
    cache_uri: FolderUri | None = None
    """The folder for tokenized data, which jobs may share. Default: `cache/` in the output
    folder."""

    rules = (
        Rule(
            "set eval or evalFraction, not both",
            "!has(self.evalFraction) || size(self.eval) == 0",
            lambda data: data.eval_fraction is None or not data.eval,
        ),
        Rule(
            "set promptField and responseField together",
            "has(self.promptField) == has(self.responseField)",
            lambda data: (data.prompt_field is None) == (data.response_field is None),
        ),
        *map(_not_ignored, ("text_field", "prompt_field", "response_field", "verdict_field")),
        Rule(
            "give a weight to every source in train, or to none",
            "self.train.all(s, has(s.weight)) || self.train.all(s, !has(s.weight))",
            lambda data: len({source.weight is None for source in data.train}) == 1,
        ),
        Rule(
            "remove weight from eval, where every row counts once; a name gives a source a loss "
            "of its own",
            "self.eval.all(s, !has(s.weight))",
            lambda data: all(source.weight is None for source in data.eval),
        ),
    )

    @property
    def weighted(self) -> bool:
        return self.train[0].weight is not None
