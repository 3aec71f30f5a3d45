"""The pools that a plan is made for, and their GPUs."""

from collections.abc import Iterable
from pathlib import Path

import yaml
from pydantic import Field, ValidationError

from mptj_api import names
from mptj_api.errors import BadInputError
from mptj_api.sizing.hardware import CATALOGUE, Gpu, NamedPool, matching
from mptj_api.spec import JobSpec
from mptj_api.wire import Record


class Values(Record):
    gpus: list[Gpu] = Field(default_factory=list)
    pools: list[NamedPool] | None = None
    extra_pools: list[NamedPool] = Field(default_factory=list)


def _pools_named_after(gpus: Iterable[str]) -> list[NamedPool]:
    return [NamedPool(name=name, family=name.partition("-")[0], gpu=name) for name in gpus]


SHIPPED_POOLS = _pools_named_after(
    ("h100", "h100-nvl", "h100-pcie", "a100-80gb", "a100-40gb", "h200", "b200")
)
"""The chart's default GPU pools."""


def pools_of(values: Values) -> list[NamedPool]:
    pools = {pool.name: pool for pool in (SHIPPED_POOLS if values.pools is None else values.pools)}
    for extra in values.extra_pools:
        pools[extra.name] = NamedPool.model_validate(
            pools.get(extra.name, extra).to_dict() | extra.to_dict()
        )
    return list(pools.values())


def read_values(path: Path | None) -> Values:
    if path is None:
        return Values()
    try:
        return Values.model_validate(yaml.safe_load(path.read_bytes()) or {})
    except (OSError, yaml.YAMLError, ValidationError) as error:
        raise BadInputError(f"{path} can't be read as the chart's values: {error}") from error


def gpus_by_pool(spec: JobSpec, values: Values, asked: list[str]) -> dict[str, Gpu]:
    """The pools that the job names, in its order; every GPU pool if it names none."""
    gpus = CATALOGUE | {gpu.name: gpu for gpu in values.gpus}
    own = [pool for pool in pools_of(values) if pool.gpu]
    if unknown := [pool for pool in own if pool.gpu not in gpus]:
        raise BadInputError(f"Pool {unknown[0].name} has the GPU {unknown[0].gpu}: add it to gpus.")
    wanted = asked or [name for name in spec.pools if name != names.CPU_POOL]
    wanted = wanted or [pool.name for pool in own]
    chosen: dict[str, Gpu] = {}
    for name in wanted:
        found = matching(name, own) or matching(name, _pools_named_after(gpus))
        if not found:
            raise BadInputError(
                f"No pool or GPU is called {name}. The catalogue has {', '.join(gpus)}; for your "
                "own, pass the chart's values with --values."
            )
        chosen |= {pool.name: gpus[pool.gpu] for pool in found if pool.gpu}
    return chosen
