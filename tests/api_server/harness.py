"""A control plane with the chart installed, the operator's processes, and stand-in nodes."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

from kubernetes.aio import client, config
from prometheus_client.parser import text_string_to_metric_families

from mptj_operator.config import Json
from mptj_operator.runtime import kube
from mptj_operator.runtime.kube import Kube
from tests.api_server import kubelet
from tests.cluster.control_plane import ControlPlane
from tests.cluster.machine import loopback
from tests.cluster.machine.daemon import Daemon, free_ports
from tests.cluster.machine.waiting import wait_for

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "mptj"
SYSTEM = "mptj-system"
IMAGES = {
    "operator": {"image": {"repository": "example.test/operator"}},
    "trainer": {"image": {"repository": "example.test/trainer", "tag": "1"}},
}

T = TypeVar("T")


class Operator:
    """One replica, with the rights and the settings that the chart gave it."""

    def __init__(self, plane: ControlPlane, name: str) -> None:
        self._plane = plane
        self.daemon = Daemon(plane.state_dir / "logs", name)
        self.url = ""

    def start(self) -> None:
        plane, (port,) = self._plane, free_ports(1)
        settings = plane.state_dir / f"{self.daemon.name}.yaml"
        config_map = plane.get(kube.path("v1", "configmaps", SYSTEM, "mptj"))
        settings.write_text(config_map["data"]["config.yaml"])
        self.url = f"http://127.0.0.1:{port}"
        self.daemon.start(
            *(sys.executable, "-m", "mptj_operator", "--config", settings),
            *("--host", "127.0.0.1", "--port", port),
            env={"KUBECONFIG": str(plane.kubeconfig_for(SYSTEM, "mptj"))},
        )
        self.daemon.wait_until(lambda: loopback.answers(f"{self.url}/readyz"))

    def terminate(self) -> None:
        if pid := self.daemon.pid:
            os.kill(pid, signal.SIGTERM)
            wait_for("the operator to exit", lambda: not self.daemon.pid, interval=0.05)
        self.daemon.stop()

    def metric(self, name: str, **labels: str) -> float | None:
        text = loopback.get(f"{self.url}/metrics").decode()
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        found = (s for s in samples if s.name == name and labels.items() <= s.labels.items())
        return next((sample.value for sample in found), None)

    def leads(self) -> bool:
        return self.metric("mptj_operator_leader") == 1


class Harness:
    """The stand-ins live on an event loop in a thread. These methods are for any other thread."""

    def __init__(self, plane: ControlPlane, values: Json) -> None:
        self.plane = plane
        self.values = values
        self.operator = Operator(plane, "operator")
        self._loop = asyncio.new_event_loop()

    @contextlib.contextmanager
    def running(self, step_seconds: float = 0.1) -> Iterator["Harness"]:
        with contextlib.ExitStack() as stack:
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
            stack.callback(self._loop.close)
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self.wait(self._start_stand_ins(step_seconds))
            stack.callback(lambda: self.wait(self._stop_stand_ins()))
            self.add_namespace(SYSTEM)
            self.install()
            stack.callback(lambda: self.operator.daemon.stop())
            self.operator.start()
            yield self

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)

    def call(self, function: Callable[[], T]) -> T:
        """Run something that touches the stand-ins, between two of their steps."""

        async def between_steps() -> T:
            if self._kubelet_task.done():
                self._kubelet_task.result()
            return function()

        return self.wait(between_steps())

    def get(self, url: str) -> Json | None:
        return self.wait(self.api.get(url))

    def request(self, method: str, url: str, body: object = None, **query: str) -> Json:
        kind = kube.MERGE_PATCH if method == "PATCH" else "application/json"
        return self.wait(self.api.request(method, url, body, content_type=kind, query=query))

    def try_to_create(self, job: Json) -> Json:
        """Have the API server check a job as strictly as kubectl asks it to, and store nothing."""
        url = kube.job_path("default")
        return self.request("POST", url, job, dryRun="All", fieldValidation="Strict")

    def install(self, **values: object) -> None:
        """`helm upgrade --install`, with these values over the harness's own."""
        files = []
        for index, layer in enumerate((IMAGES, self.values, values)):
            files += ["-f", self.plane.state_dir / f"values-{index}.json"]
            files[-1].write_text(json.dumps(layer))
        self.plane.helm("upgrade", "--install", "mptj", CHART, "-n", SYSTEM, *files)

    def restart_operator(self) -> None:
        self.operator.terminate()
        self.operator.start()

    def add_namespace(self, name: str) -> None:
        """Every namespace enforces the restricted Pod Security Standard."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        account = kube.path("v1", "serviceaccounts", name, "default")
        wait_for("the default ServiceAccount", lambda: self.get(account), interval=0.02)

    def define(self, api: str, kind: str, spec: Json) -> None:
        """Serve another project's kind, with this schema for its `spec`."""
        group, version = api.split("/")
        plural = f"{kind.lower()}s"
        status = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        parts = {"spec": spec, "status": status}
        schema = {"openAPIV3Schema": {"type": "object", "properties": parts}}
        crd = {
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }
        self.request("POST", kube.path("apiextensions.k8s.io/v1", "customresourcedefinitions"), crd)
        discovery = ("api-resources", f"--api-group={group}")
        wait_for(f"{kind} to be served", lambda: plural in self.plane.kubectl(*discovery).stdout)

    def add_node(
        self, name: str, labels: dict[str, str], gpus: int = 0, taints: tuple[Json, ...] = ()
    ) -> None:
        self.request("POST", "/api/v1/nodes", kubelet.node(name, labels, gpus))
        # This also lifts the not-ready taint that every new Node is given.
        self.request("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": list(taints)}})

    def lose_node(self, name: str) -> None:
        self.call(lambda: self.kubelet.lose(name))
        url = f"/api/v1/nodes/{name}"
        taint = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}
        self.request("PATCH", url, {"spec": {"taints": [taint]}})
        unknown = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
        self.request("PATCH", f"{url}/status", {"status": unknown})

    async def _start_stand_ins(self, step_seconds: float) -> None:
        settings = client.Configuration()
        await config.load_kube_config(str(self.plane.kubeconfig), client_configuration=settings)
        self.api = Kube(settings)
        self.kubelet = kubelet.Kubelet(self.api, step_seconds)
        self._kubelet_task = asyncio.create_task(self.kubelet.run())

    async def _stop_stand_ins(self) -> None:
        self._kubelet_task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._kubelet_task
        await self.api.close()
        held = asyncio.all_tasks() - {asyncio.current_task()}  # Requests for news.
        for task in held:
            task.cancel()
        await asyncio.gather(*held, return_exceptions=True)
