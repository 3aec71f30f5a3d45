"""Which pools a job can run in, and on how few workers."""

from bisect import bisect_left
from dataclasses import dataclass

from mptj_api.sizing.hardware import matching
from mptj_api.sizing.search import state_shortfall
from mptj_api.spec import AnyJobSpec, JobSpec, Mode
from mptj_api.status.conditions import ConditionReason
from mptj_operator.config import Config, Pool
from mptj_operator.planning.draft import Draft
from mptj_operator.planning.nodes import bans
from mptj_operator.resources import schedulers
from mptj_operator.state.actions import Why


@dataclass(frozen=True)
class Option:
    pool: Pool
    mode: Mode
    least: int
    """The fewest workers that a round here may have."""


def requested(spec: AnyJobSpec, config: Config) -> list[Pool]:
    """Return the pools that the job may use, in the user's order and then the chart's."""
    if not spec.pools:
        return [pool for pool in config.pools if pool.gpu]
    found = {pool.name: pool for name in spec.pools for pool in matching(name, config.pools)}
    return list(found.values())


def assess(spec: AnyJobSpec, config: Config, pool: Pool) -> Option | Why:
    """Return how the job would run in a pool, or why it can't."""
    gpu = config.gpu_of(pool)
    mode = spec.precision.mode_on(has_fp8=gpu is None or gpu.fp8)
    if mode is None:
        able = [p.name for p in config.pools if (card := config.gpu_of(p)) and card.fp8]
        return Why(
            ConditionReason.PRECISION_UNSUPPORTED,
            f"Pool {pool.name} has no FP8. Name a pool that has ({', '.join(able) or 'none'}) in "
            "spec.pools, or create the job with precision.fallback: bf16.",
        )
    is_gang = schedulers.for_job(spec, config).admits
    least = spec.workers if is_gang else spec.least_workers
    sizes = range(least, spec.workers + 1, spec.worker_multiple)
    if gpu is None or not isinstance(spec, JobSpec):
        return Option(pool, mode, sizes[0])
    if shortfall := state_shortfall(spec, gpu, spec.workers):
        return Why(ConditionReason.DOES_NOT_FIT, f"In pool {pool.name}: {shortfall}")
    first = bisect_left(sizes[:-1], True, key=lambda size: not state_shortfall(spec, gpu, size))
    return Option(pool, mode, sizes[first])


def options(spec: AnyJobSpec, config: Config) -> list[Option] | Why:
    """Return every pool that the job can run in or, if there is none, the reason."""
    results = [assess(spec, config, pool) for pool in requested(spec, config)]
    if able := [result for result in results if isinstance(result, Option)]:
        return able
    if notes := [result for result in results if isinstance(result, Why)]:
        return min(notes, key=lambda note: note.reason != ConditionReason.DOES_NOT_FIT)
    return Why(
        ConditionReason.NO_SUCH_POOL,
        f"There is no pool named {', '.join(spec.pools) or 'for GPUs'}. Set spec.pools to some of "
        f"{', '.join(pool.name for pool in config.pools)}, or add a pool to the chart's values.",
    )


def if_still_requested(draft: Draft, name: str) -> Pool | None:
    """Return the named pool, or None if the chart or the job no longer has it."""
    pool = draft.config.pool(name)
    return pool if pool in requested(draft.spec, draft.config) else None


def _broken_nodes(draft: Draft) -> set[str]:
    """Return the job's faulty nodes, except those that only had no GPU to offer for a moment."""
    ledger = draft.status.recovery
    brief = {ban.node for ban in ledger.bans if ban.reason == bans.NO_GPU_OFFERED}
    return set(ledger.faulty_nodes) - brief


def has_nodes(draft: Draft, pool: Pool) -> bool:
    broken = _broken_nodes(draft)
    return any(
        pool.name in node.pools and node.ready and not node.cordoned and name not in broken
        for name, node in draft.seen.nodes.items()
    )


def promising(draft: Draft, able: list[Option]) -> list[Option]:
    """Return the options whose pools have nodes or can get them; failing that, all."""
    return [o for o in able if o.pool.autoscaled or has_nodes(draft, o.pool)] or able


def refusal_beside_nodes(draft: Draft) -> str:
    """Return why the job can't run in the first of its pools that has nodes, or ""."""
    present = (pool for pool in requested(draft.spec, draft.config) if has_nodes(draft, pool))
    results = (assess(draft.spec, draft.config, pool) for pool in present)
    return next((result.message for result in results if isinstance(result, Why)), "")


def all_faulty(draft: Draft, able: list[Option]) -> bool:
    """Whether every node that the job could ever have has shown a GPU fault."""
    faulty = _broken_nodes(draft)
    if not faulty or any(option.pool.autoscaled for option in able):
        return False
    wanted = {option.pool.name for option in able}
    nodes = {name for name, node in draft.seen.nodes.items() if node.pools & wanted}
    return bool(nodes) and nodes.issubset(faulty)
