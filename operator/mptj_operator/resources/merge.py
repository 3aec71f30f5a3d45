"""Merging a `podTemplate` over a generated pod."""

from typing import Any

_KEYS = {"volumeMounts": "mountPath"}
_APPENDED = frozenset(
    {
        "tolerations",
        "envFrom",
        "topologySpreadConstraints",
        "requiredDuringSchedulingIgnoredDuringExecution",
        "preferredDuringSchedulingIgnoredDuringExecution",
    }
)


def merge(base: Any, over: Any, field: str = "") -> Any:
    """Maps merge, null deletes, and lists merge by name. Neither argument is changed.

    Nonsense passes through: the API server refuses the pod, and says why better than we could.
    """
    if isinstance(base, dict) and isinstance(over, dict):
        merged = base | {key: merge(base.get(key), value, key) for key, value in over.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(base, list) and isinstance(over, list):
        return _merge_lists(base, over, field)
    return over


def _merge_lists(base: list[Any], over: list[Any], field: str) -> list[Any]:
    if field in _APPENDED:
        return [*base, *over]
    if field == "nodeSelectorTerms":
        # Terms are alternatives. Each must also satisfy the pool, or a round could span two.
        return [_both(one, other) for one in base for other in over] or base or over
    key = _KEYS.get(field, "name")
    if not all(isinstance(item, dict) and isinstance(item.get(key), str) for item in base + over):
        return over
    items = {item[key]: item for item in base}
    for item in over:
        # Merging two variables, or two volumes, could give one with two sources.
        whole = field in ("env", "volumes")
        items[item[key]] = item if whole else merge(items.get(item[key]), item)
    return list(items.values())


def _both(one: Any, other: Any) -> Any:
    try:
        return {kind: [*one.get(kind, ()), *other.get(kind, ())] for kind in one | other}
    except TypeError:
        return other
