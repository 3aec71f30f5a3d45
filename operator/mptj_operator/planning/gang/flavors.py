"""Making Kueue choose a ResourceFlavor that has the pool's nodes.

Kueue matches a flavor with only those tests of a pod's affinity that are about the flavor's own
labels, and a term with no such test matches every flavor. So each term also rules out the values
that other GPUs have, which changes nothing for the pool's own nodes.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from mptj_operator.config import Pool
from mptj_operator.planning.draft import Draft
from mptj_operator.resources.merge import merge
from mptj_operator.state.pod import Pod

_OF_HARDWARE = (
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "node.kubernetes.io/instance-type",
    "nvidia.com/gpu.product",
)
"""Labels whose value decides which GPU a node has."""
_Label = tuple[str, str]


def _labels_of(
    draft: Draft, pool: Pool, keys: Iterable[str], *, by_nodes: bool = True
) -> Iterator[_Label]:
    """Yield a pool's values for these label keys, from its selector terms and its nodes."""
    keys = set(keys)
    for test in (test for term in pool.node_selector_terms for test in term.match_expressions):
        if test.operator == "In" and test.key in keys:
            yield from ((test.key, value) for value in test.values or ())
    nodes = draft.seen.nodes.values() if by_nodes else ()
    for node in (node for node in nodes if pool.name in node.pools):
        yield from ((key, node.labels[key]) for key in keys & node.labels.keys())


def _pairs(labels: dict[str, list[str]]) -> set[_Label]:
    return {(key, value) for key, values in labels.items() for value in values}


def _by_key(labels: Iterable[_Label]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for key, value in sorted(labels):
        found[key].append(value)
    return dict(found)


def foreign_labels(draft: Draft, pool: Pool) -> dict[str, list[str]]:
    """Return the labels that the pool's pods must rule out, since only other GPUs have them."""
    others = (p for p in draft.config.pools if pool.gpu and p.gpu not in (None, pool.gpu))
    # One instance type may come with several GPUs, and only the pool's own nodes would show that.
    by_nodes = any(pool.name in node.pools for node in draft.seen.nodes.values())
    foreign = {
        label for p in others for label in _labels_of(draft, p, _OF_HARDWARE, by_nodes=by_nodes)
    }
    foreign |= _pairs(draft.status.search.wrong_labels.get(pool.name, {}))
    return _by_key(foreign.difference(_labels_of(draft, pool, (key for key, _ in foreign))))


def rule_out_own_nodes(draft: Draft, pool: Pool, foreign: dict[str, list[str]]) -> bool:
    """Whether the pool has since got a node with one of the `foreign` labels."""
    return bool(foreign) and not _pairs(foreign).isdisjoint(_labels_of(draft, pool, foreign))


def chosen_labels(draft: Draft, pool: Pool, pod: Pod) -> dict[str, str]:
    """Return the labels that the gang scheduler added to an admitted pod's node selector."""
    template = merge(pool.pod_template, draft.spec.pod_template).get("spec") or {}
    own = template.get("nodeSelector") or {}
    return {key: value for key, value in pod.node_selector.items() if key not in own}


def wrong_labels(draft: Draft, pool: Pool, pod: Pod) -> dict[str, str]:
    """Return the chosen labels that no node of the pool has, unless an autoscaler may add one."""
    nodes = [node for node in draft.seen.nodes.values() if pool.name in node.pools]
    chosen = chosen_labels(draft, pool, pod) if nodes and not pool.autoscaled else {}
    return {k: value for k, value in chosen.items() if all(n.labels.get(k) != value for n in nodes)}


def remember(draft: Draft, pool: Pool, wrong: dict[str, str]) -> None:
    search = draft.status.search
    labels = _by_key(_pairs(search.wrong_labels.get(pool.name, {})) | {*wrong.items()})
    draft.update(search=search.but(wrong_labels=search.wrong_labels | {pool.name: labels}))
