"""The same run on the local cluster twice: under the operator, and under a plain Indexed Job."""

import json
import os
import shutil
import signal
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from benchmarks.recovery.timeline import Mark, Timeline
from mptj_api import names, uris
from mptj_api.protocol import Assignment
from mptj_api.spec import JobSpec
from tests.cluster.local_cluster import SHARED_CLAIM, LocalCluster
from tests.cluster.machine.waiting import wait_for
from tests.e2e.jobs import ClusterJob

WORKERS = 2
MIN_WORKERS = 1
CHECKPOINT_EVERY_STEPS = 10
PATIENCE_SECONDS = 240
_SETTLING_STEPS = 3
_PLANTED = {
    "planted.py": "sitecustomize.py",
    "plain_worker.py": "plain_worker.py",
}

Json = dict[str, Any]


class Contender(ABC):
    """A job that can be harmed, and that leaves marks."""

    _label: str
    """The label of its pods that holds its name."""

    def __init__(self, cluster: LocalCluster, name: str) -> None:
        self.cluster, self.name, self.workers = cluster, name, WORKERS
        self._job = ClusterJob(cluster, name)
        self._decisions: set[float] = set()
        planted = cluster.shared_dir / f"{name}-planted"
        planted.mkdir()
        for source, target in _PLANTED.items():
            shutil.copy(Path(__file__).with_name(source), planted / target)
        self._marks = planted / "marks.jsonl"
        self._marks.touch()
        self._marks.chmod(0o666)
        self._env = [
            {"name": "PYTHONPATH", "value": f"{uris.mount_path(SHARED_CLAIM)}/{planted.name}"},
            {"name": "OMP_NUM_THREADS", "value": "1"},
        ]
        self._spec: Json = {
            "workers": WORKERS,
            "minWorkers": MIN_WORKERS,
            "pools": [names.CPU_POOL],
            "model": {"preset": "tiny"},
            "data": {"train": [{"uri": "sample://python-docs"}], "sequenceLength": 16},
            "training": {
                "steps": 1_000_000,
                "globalBatchSize": 4,
                "learningRate": 3e-4,
                "logEverySteps": 1,
            },
            "precision": {"mode": "fp32"},
            "output": {
                "uri": f"pvc://{SHARED_CLAIM}/{name}",
                "checkpointEverySteps": CHECKPOINT_EVERY_STEPS,
            },
            "env": self._env,
        }

    def timeline(self) -> Timeline:
        return Timeline.read(self._marks, [Mark("decided", at) for at in self._decisions])

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def scale(self, workers: int) -> None: ...

    def crash(self, rank: int) -> None:
        os.kill(self._job.rank_pid(self.timeline().pod_of(rank)), signal.SIGKILL)

    def evict(self, rank: int) -> None:
        pod = self.timeline().pod_of(rank)
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/default/pods/{pod}/eviction"
        self._job.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))

    def settle(self, since: float) -> None:
        """Wait for a new round at full size. Polling kubectl would take the workers' cores."""
        wait_for(
            f"{self.name} to train on {self.workers} workers",
            lambda: self.timeline().steps_of_new_round(since, self.workers) >= _SETTLING_STEPS,
            PATIENCE_SECONDS,
            interval=0.5,
            explain=self._logs,
        )

    def _create(self, manifest: Json) -> None:
        self._job.kubectl("create", "--validate=false", "-f", "-", input=json.dumps(manifest))

    def _logs(self) -> str:
        selector = f"--selector={self._label}={self.name}"
        return str(self._job.kubectl("logs", selector, "--prefix", "--tail=25", check=False))


class OperatorJob(Contender):
    _label = names.JOB_LABEL

    def start(self) -> None:
        head = {"apiVersion": names.API_VERSION, "kind": names.KIND}
        self._create(head | {"metadata": {"name": self.name}, "spec": self._spec})

    def scale(self, workers: int) -> None:
        self.workers = workers
        self._job.kubectl("scale", "mptj", self.name, f"--replicas={workers}")

    def settle(self, since: float) -> None:
        super().settle(since)
        status = self._job.status()
        rounds = filter(None, (*status.rounds, status.current))
        self._decisions |= {each.start_time.timestamp() for each in rounds}

    def own_goodput(self) -> float:
        (series,) = self.cluster.query(f'mptj_goodput_ratio{{training_job="{self.name}"}}')
        return series.value


class PlainJob(Contender):
    """Its supervisor learns of each fault as it strikes, and at once makes another Job.

    So neither detection nor the Job controller's back-off is in its time, and the new pods don't
    wait for the old to go.
    """

    _label = "app"
    _round = 0

    def start(self) -> None:
        service = {"clusterIP": "None", "publishNotReadyAddresses": True}
        self._create(
            {
                "apiVersion": "v1",
                "kind": "Service",
                "metadata": {"name": self.name},
                "spec": service | {"selector": {self._label: self.name}},
            }
        )
        self._restart()

    def scale(self, workers: int) -> None:
        self.workers = workers
        self._restart()

    def crash(self, rank: int) -> None:
        super().crash(rank)
        self._restart()

    def evict(self, rank: int) -> None:
        super().evict(rank)
        self._restart()

    def _restart(self) -> None:
        old, self._round = f"{self.name}-{self._round}", self._round + 1
        self._decisions.add(time.time())
        self._create(self._manifest(f"{self.name}-{self._round}"))
        self._job.kubectl("delete", "job", old, "--wait=false", "--ignore-not-found")

    def _manifest(self, name: str) -> Json:
        spec = JobSpec.model_validate(self._spec)
        assignment = Assignment(
            name=self.name,
            namespace="default",
            uid=self.name,
            device="cpu",
            spec=Assignment.spec_for_workers(spec),
        )
        lead = f"{name}-0.{self.name}.default.svc.cluster.local."
        arguments = [assignment.to_json(), str(self._round), str(self.workers), lead]
        pod_name = {"fieldRef": {"fieldPath": "metadata.name"}}
        image = self.cluster.images.trainer
        container = {
            "name": names.CONTAINER,
            "image": f"{image.repository}:{image.tag}",
            "command": ["python", "-m", "plain_worker", *arguments],
            "env": [*self._env, {"name": names.WORKER_ENV, "valueFrom": pod_name}],
            "volumeMounts": [{"name": "claim", "mountPath": uris.mount_path(SHARED_CLAIM)}],
        }
        apart = {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": {"job-name": name}},
        }
        pod = {
            "containers": [container],
            "volumes": [{"name": "claim", "persistentVolumeClaim": {"claimName": SHARED_CLAIM}}],
            "subdomain": self.name,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": spec.recovery.grace_period_seconds,
            "topologySpreadConstraints": [apart],
        }
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": name},
            "spec": {
                "completionMode": "Indexed",
                "completions": self.workers,
                "parallelism": self.workers,
                "backoffLimit": 0,
                "template": {"metadata": {"labels": {self._label: self.name}}, "spec": pod},
            },
        }
