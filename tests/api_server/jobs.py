"""Manifests for tests, and handles on the namespace and the jobs of one test."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import yaml

from mptj_api import names
from mptj_api.reasons import Reason
from mptj_api.spec import JobSpec
from mptj_api.status import Condition, JobStatus, Phase
from mptj_operator.config import Json
from mptj_operator.resources.merge import merge
from mptj_operator.runtime import kube
from tests.api_server.agents import Run
from tests.api_server.harness import Harness
from tests.api_server.kubelet import Worker
from tests.cluster.machine.waiting import wait_for

H100 = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
A100 = {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB"}
PATIENCE = 120


def manifest(name: str = "job", **spec: object) -> Json:
    """A job that trains until the test ends it."""
    base = {
        "model": {"preset": "tiny"},
        "data": {"train": [{"uri": "sample://python-docs"}]},
        "training": {"steps": 1_000_000, "learningRate": 0.001},
        "output": {"uri": "s3://runs/job"},
    }
    kind = {"apiVersion": names.API_VERSION, "kind": names.KIND}
    return kind | {"metadata": {"name": name}, "spec": merge(base, spec)}


@dataclass
class Job:
    harness: Harness
    namespace: str
    name: str

    @property
    def url(self) -> str:
        return kube.job_path(self.namespace, self.name)

    @property
    def status(self) -> JobStatus:
        return JobStatus.model_validate(self.harness.get(self.url).get("status", {}))

    @property
    def run(self) -> Run:
        return self.harness.kubelet.runs[self.namespace, self.name]

    def pods(self) -> list[Json]:
        selector = f"{names.JOB_LABEL}={self.name}"
        return self.harness.request("GET", kube.pod_path(self.namespace), labelSelector=selector)[
            "items"
        ]

    def pod_url(self, name: str) -> str:
        return kube.pod_path(self.namespace, name)

    def holding(self) -> list[str]:
        """The pods that hold GPUs, or ask for them."""
        live = [pod for pod in self.pods() if pod["status"]["phase"] in ("Pending", "Running")]
        return [pod["metadata"]["name"] for pod in live]

    def events(self) -> list[Json]:
        url, selector = (
            kube.path("v1", "events", self.namespace),
            f"involvedObject.name={self.name}",
        )
        return self.harness.request("GET", url, fieldSelector=selector)["items"]

    def event(self, reason: str) -> Json:
        return self.eventually(
            f"the Event {reason}", lambda: [e for e in self.events() if e["reason"] == reason]
        )[-1]

    def edit(self, **spec: object) -> None:
        self.harness.request("PATCH", self.url, {"spec": spec})

    def worker(self, name: str) -> Worker:
        return self.harness.kubelet.workers[self.namespace, name]

    def crash(self, name: str, reason: Reason = Reason.CRASHED, message: str = "") -> None:
        agent = self.worker(name).agent
        self.harness.call(lambda: self.run.crash(agent, reason, time.time(), message))

    def kill(self, name: str, **terminated: object) -> None:
        """End a container with no word from its agent."""

        def kill() -> None:
            worker = self.worker(name)
            worker.killed, worker.agent.exit_code = terminated, terminated["exitCode"]

        self.harness.call(kill)

    def pause(self) -> None:
        """Before its first pod: its rounds begin, and take no step."""
        spec = JobSpec.model_validate(self.harness.get(self.url)["spec"])
        run = Run(spec, paused=True)
        self.harness.call(
            lambda: self.harness.kubelet.runs.update({(self.namespace, self.name): run})
        )

    def slow_down(self, node: str) -> None:
        """As if it had long been at half speed, which spares the operator's patience."""
        self.run.slowdowns[node] = 2
        self.until("a slow worker", lambda status: status.current.straggler)
        long_ago = {"current": {"straggler": {"since": "2020-01-01T00:00:00Z"}}}
        self.harness.request("PATCH", f"{self.url}/status", {"status": long_ago})

    def complete(self) -> JobStatus:
        self.run.last_step = 1
        return self.reaches(Phase.SUCCEEDED)

    def eventually(self, what: str, condition: Callable[[], object]):
        return wait_for(what, condition, PATIENCE, interval=0.1, explain=self._explain)

    def until(self, what: str, holds: Callable[[JobStatus], object]) -> JobStatus:
        return self.eventually(what, lambda: holds(status := self.status) and status)

    def reaches(self, phase: Phase) -> JobStatus:
        status = self.until(phase, lambda s: s.phase is phase or s.phase.finished)
        assert status.phase is phase, self._explain()
        return status

    def trains(self, workers: int | None = None, *, after: int = 0) -> JobStatus:
        """Wait for a round later than `after` to take a step."""

        def holds(status: JobStatus) -> bool:
            assert not status.phase.finished, self._explain()
            stepping = status.current and status.current.step and not status.current.cause
            return bool(stepping) and status.round > after and workers in (None, status.workers)

        return self.until(f"a round after {after} with {workers or 'any'} workers", holds)

    def says(self, reason: str, kind: str = "Running") -> Condition:
        def find() -> Condition | None:
            found = (c for c in self.status.conditions if (c.type, c.reason) == (kind, reason))
            return next(found, None)

        return self.eventually(f"the condition {kind} to say {reason}", find)

    def _explain(self) -> str:
        self.harness.call(lambda: None)  # Raises what killed the kubelet, if anything has.
        status = (self.harness.get(self.url) or {}).get("status")
        return f"{yaml.safe_dump(status)}\n{self.harness.operator.daemon.log.read_text()[-3000:]}"


@dataclass
class Tenant:
    """One test's namespace, and its nodes, which are the only ones while it runs."""

    harness: Harness
    namespace: str

    def node(self, name: str, labels: dict[str, str] = H100, gpus: int = 1, **more) -> str:
        self.harness.add_node(f"{self.namespace}-{name}", labels, gpus, **more)
        return f"{self.namespace}-{name}"

    def nodes(self, count: int, labels: dict[str, str] = H100, gpus: int = 1) -> list[str]:
        return [self.node(f"n{index}", labels, gpus) for index in range(count)]

    def submit(self, name: str = "job", **spec: object) -> Job:
        self.harness.request("POST", kube.job_path(self.namespace), manifest(name, **spec))
        return Job(self.harness, self.namespace, name)

    def create(self, plural: str, body: Json) -> Json:
        return self.harness.request("POST", kube.path("v1", plural, self.namespace), body)

    def kubectl(self, *args: object, **options):
        return self.harness.plane.kubectl("-n", self.namespace, *args, **options)

    def clear(self) -> None:
        harness = self.harness
        harness.request("DELETE", kube.job_path(self.namespace))
        harness.request("DELETE", kube.pod_path(self.namespace), {"gracePeriodSeconds": 0})
        harness.request("DELETE", "/api/v1/nodes")
        harness.kubelet.obstacle = lambda pod: None
