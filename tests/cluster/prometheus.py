"""A Prometheus that scrapes the pods annotated `prometheus.io/scrape`."""

import json
import shutil
import urllib.error
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.cluster.machine import loopback
from tests.cluster.machine.commands import ClusterError
from tests.cluster.machine.daemon import Daemon
from tests.cluster.machine.tools import tool


@dataclass(frozen=True)
class Series:
    labels: dict[str, str]
    samples: list[tuple[float, float]]
    """(Unix time, value), oldest first. An instant query gives one."""

    @property
    def value(self) -> float:
        return self.samples[-1][1]


class Prometheus:
    def __init__(self, daemon: Daemon, port: int) -> None:
        self._daemon = daemon
        self._address = f"127.0.0.1:{port}"
        self.url = f"http://{self._address}"

    def start(self, folder: Path, kubeconfig: Path, enter: Sequence[str]) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        (folder / "config.yaml").write_text(json.dumps(_config(kubeconfig)))
        self._daemon.start(
            *enter,
            tool("prometheus"),
            f"--config.file={folder}/config.yaml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={self._address}",
        )
        self._daemon.wait_until(lambda: loopback.answers(f"{self.url}/-/ready"))

    def query(self, promql: str) -> list[Series]:
        return self._ask("query", query=promql)

    def query_range(self, promql: str, start: float, end: float, step: float) -> list[Series]:
        return self._ask("query_range", query=promql, start=start, end=end, step=step)

    def _ask(self, endpoint: str, **parameters: object) -> list[Series]:
        url = f"{self.url}/api/v1/{endpoint}?{urllib.parse.urlencode(parameters)}"
        try:
            data = json.loads(loopback.get(url))["data"]
        except urllib.error.HTTPError as error:
            raise ClusterError(f"Prometheus refused {parameters}: {error.read()!r}") from None
        if data["resultType"] == "scalar":
            return [_series({"metric": {}, "value": data["result"]})]
        return [_series(result) for result in data["result"]]


def _series(result: dict[str, Any]) -> Series:
    samples = result.get("values") or [result["value"]]
    return Series(result["metric"], [(time, float(value)) for time, value in samples])


def _config(kubeconfig: Path) -> dict[str, object]:
    pod = "__meta_kubernetes_pod"
    scrape, port = (f"{pod}_annotation_prometheus_io_{key}" for key in ("scrape", "port"))
    pods = {
        "job_name": "pods",
        "honor_labels": True,
        "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": str(kubeconfig)}],
        "relabel_configs": [
            {"source_labels": [scrape, f"{pod}_phase"], "regex": "true;Running", "action": "keep"},
            {"source_labels": [f"{pod}_ip", port], "separator": ":", "target_label": "__address__"},
        ],
    }
    return {"global": {"scrape_interval": "1s"}, "scrape_configs": [pods]}
