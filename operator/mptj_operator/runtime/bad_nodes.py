"""Gathering the jobs' bans in a ConfigMap, so that they outlive those jobs and this leader."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import ValidationError

from mptj_api.metrics import OPERATOR_METRICS
from mptj_api.recovery.ledger import Ban
from mptj_operator.config import Config
from mptj_operator.runtime import kube
from mptj_operator.runtime.cache import ClusterCache
from mptj_operator.runtime.kube import ApiError, Kube
from mptj_operator.state.node_faults import NodeFaults
from mptj_operator.state.observation import BadNode

log = logging.getLogger(__name__)

_KEY = "faults.json"
_LOOK_SECONDS = 1
_RETRY_SECONDS = 10
_FAULTS, _BAD_NODES = "mptj_node_faults_total", "mptj_bad_node_until_timestamp_seconds"


class BadNodes(Collector):
    def __init__(self, config: Config, api: Kube, cache: ClusterCache) -> None:
        self.current: dict[str, BadNode] = {}
        self._config, self._api, self._cache = config, api, cache
        self._url = kube.path(
            "v1", "configmaps", config.namespace, f"{config.lease_name}-bad-nodes"
        )
        self._known = NodeFaults()
        self._stored: NodeFaults | None = None

    async def keep(self) -> None:
        """Keep the ConfigMap up to date, for as long as this replica leads."""
        try:
            while True:
                try:
                    await self._look()
                except ApiError as error:
                    log.warning("The list of bad nodes is not being stored: %s", error)
                    await asyncio.sleep(_RETRY_SECONDS)
                await asyncio.sleep(_LOOK_SECONDS)
        finally:
            self.current, self._known, self._stored = {}, NodeFaults(), None

    def collect(self) -> Iterable[Metric]:
        counted, timed = OPERATOR_METRICS[_FAULTS], OPERATOR_METRICS[_BAD_NODES]
        faults = CounterMetricFamily(_FAULTS, counted.help, labels=counted.labels)
        for node, counts in self._known.counts.items():
            for reason, count in counts.items():
                faults.add_metric([node, reason], count)
        bad = GaugeMetricFamily(_BAD_NODES, timed.help, labels=timed.labels)
        for node, each in self.current.items():
            treatment = "barred" if each.barred_until else "avoided"
            bad.add_metric([node, each.reason, treatment], each.until.timestamp())
        return faults, bad

    async def _look(self) -> None:
        if self._stored is None:
            self._known = self._stored = await self._load()
        nodes = self._cache.nodes
        known = self._known = self._known.updated(self._bans(), nodes, datetime.now(UTC))
        self.current = known.bad_nodes(nodes, self._config.bad_nodes.namespaces_to_bar)
        if known != self._stored:
            body = {"data": {_KEY: known.to_json()}}
            await self._api.request("PATCH", self._url, body, content_type=kube.MERGE_PATCH)
            self._stored = known

    async def _load(self) -> NodeFaults:
        found = await self._api.get(self._url) or {}
        try:
            return NodeFaults.model_validate_json(found.get("data", {}).get(_KEY, "{}"))
        except ValidationError:
            log.warning("The stored list of bad nodes can't be read, and begins anew.")
            return NodeFaults()

    def _bans(self) -> Iterator[tuple[str, str, Ban]]:
        """Yield the bans of jobs that have trained. Any other job may itself be at fault."""
        for job in self._cache.jobs.values():
            for ban in job.status.recovery.bans if job.status and job.status.progress else ():
                yield job.key.namespace, job.uid, ban
