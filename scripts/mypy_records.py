"""A mypy plugin: methods that take a record's fields as `**changes` get that record's types."""

from collections.abc import Callable

from mypy.nodes import ARG_NAMED_OPT, TypeInfo, Var
from mypy.plugin import MethodSigContext, Plugin
from mypy.types import FunctionLike, Instance, TypeVarType, get_proper_type

_RECORD = "mptj_api.wire.Record"
_DRAFT = "mptj_operator.planning.draft.Draft"
_FIELDS_OF = {
    f"{_DRAFT}.update": "mptj_api.status.job.JobStatus",
    f"{_DRAFT}.update_round": "mptj_api.status.memory.CurrentRound",
    f"{_DRAFT}.update_placement": "mptj_api.status.memory.Placement",
    "mptj_trainer.ranks.channel.Channel.send": "mptj_trainer.ranks.channel.RankEvent",
}
"""Besides `Record.but`, which takes the fields of its own class."""


class RecordsPlugin(Plugin):
    def get_method_signature_hook(
        self, fullname: str
    ) -> Callable[[MethodSigContext], FunctionLike] | None:
        if fullname in _FIELDS_OF:
            symbol = self.lookup_fully_qualified(_FIELDS_OF[fullname])
            record = symbol and symbol.node
            assert isinstance(record, TypeInfo)
            return lambda call: _with_fields(call, record)
        return _but if fullname.endswith(".but") else None


def _but(call: MethodSigContext) -> FunctionLike:
    owner = get_proper_type(call.type)
    if isinstance(owner, TypeVarType):  # Self
        owner = get_proper_type(owner.upper_bound)
    if isinstance(owner, Instance) and owner.type.has_base(_RECORD):
        return _with_fields(call, owner.type)
    return call.default_signature


def _with_fields(call: MethodSigContext, record: TypeInfo) -> FunctionLike:
    fields = {
        name: symbol.node.type
        for base in reversed(record.mro)
        if base.has_base(_RECORD)
        for name, symbol in base.names.items()
        if isinstance(symbol.node, Var) and symbol.node.type and not symbol.node.is_classvar
    }
    return call.default_signature.copy_modified(
        arg_names=[*fields], arg_types=[*fields.values()], arg_kinds=[ARG_NAMED_OPT] * len(fields)
    )


def plugin(_version: str) -> type[Plugin]:
    return RecordsPlugin
