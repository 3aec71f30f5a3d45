"""The same run without the operator: under a plain Indexed Job, and under elastic torchrun."""

import math
import os
import signal
import time

from benchmarks.recovery.jobs import (
    DOOMED_NODE,
    HOSTNAME,
    MIN_WORKERS,
    SAFE_NODE,
    WORKERS,
    Contender,
    Json,
)
from benchmarks.recovery.planted import SAVE_STEPS
from mptj_api import names, uris
from mptj_api.protocol.down import Assignment
from mptj_api.spec import JobSpec
from tests.cluster.local_cluster import SHARED_CLAIM

CHECKPOINT_EVERY_STEPS = math.ceil(SAVE_STEPS)
"""Saves run beside training, so the best interval is the shortest that never waits for one."""


class Peer(Contender):
    """Its supervisor knows of each fault as it strikes."""

    _label = "app"

    def start(self) -> None:
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": self._labels}
        self._create("v1", "Service", self.name, service)
        self.scale(WORKERS)

    def go_on_without_node(self, cut_at: float) -> None:
        """End the rank that waits for the lost one, as if it had timed out at the cut itself."""
        pods = map(self.timeline().pod_of, range(WORKERS))
        (survivor,) = map(self._job.rank_pid, filter(self.cluster.pod_pids, pods))
        self.clock.leave_out(cut_at, time.time())
        os.kill(survivor, signal.SIGKILL)
        self.workers = MIN_WORKERS

    def take_node_back(self) -> None:
        self.scale(WORKERS)

    def _address(self, host: str) -> str:
        return f"{host}.{self.name}.default.svc.cluster.local."

    def _pod(self, module: str, *arguments: object) -> Json:
        output = self._spec["output"] | {"checkpointEverySteps": CHECKPOINT_EVERY_STEPS}
        spec = JobSpec.model_validate(self._spec | {"output": output})
        spec = spec.but(recovery=spec.recovery.but(snapshots=False))
        assignment = Assignment.of(
            spec, name=self.name, namespace="default", uid=self.name, device="cpu"
        )
        pod_name = {"fieldRef": {"fieldPath": "metadata.name"}}
        image = self.cluster.images.trainer
        container = {
            "name": names.CONTAINER,
            "image": f"{image.repository}:{image.tag}",
            "command": ["python", "-m", module, assignment.to_json(), *map(str, arguments)],
            "env": [*self._env, {"name": names.WORKER_ENV, "valueFrom": pod_name}],
            "volumeMounts": [{"name": "claim", "mountPath": uris.mount_path(SHARED_CLAIM)}],
        }
        return {
            "containers": [container],
            "volumes": [{"name": "claim", "persistentVolumeClaim": {"claimName": SHARED_CLAIM}}],
            "subdomain": self.name,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": spec.recovery.grace_period_seconds,
        }


class PlainJob(Peer):
    """At each fault it is made anew.

    So neither detection nor the Job controller's back-off is in its time, and the new pods don't
    wait for the old to go.
    """

    title = "an Indexed Job"
    _round = 0

    def scale(self, workers: int) -> None:
        self.workers = workers
        self._restart()

    def crash(self, rank: int) -> None:
        super().crash(rank)
        self._restart()

    def evict(self, rank: int) -> None:
        super().evict(rank)
        self._restart()

    def go_on_without_node(self, cut_at: float) -> None:
        super().go_on_without_node(cut_at)
        self._restart()

    def _restart(self) -> None:
        old, self._round = f"{self.name}-{self._round}", self._round + 1
        name = f"{self.name}-{self._round}"
        self._decisions.add(time.time())
        pod = self._pod("plain_worker", self._round, self.workers, self._address(f"{name}-0"))
        apart = {
            "maxSkew": 1,
            "topologyKey": HOSTNAME,
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {"matchLabels": {"job-name": name}},
        }
        if self.workers == WORKERS:
            pod["topologySpreadConstraints"] = [apart]
        else:
            pod["nodeSelector"] = {HOSTNAME: SAFE_NODE}  # A lost node is Ready for a while.
        job = {
            "completionMode": "Indexed",
            "completions": self.workers,
            "parallelism": self.workers,
            "backoffLimit": 0,
            "template": {"metadata": {"labels": self._labels}, "spec": pod},
        }
        self._create("batch/v1", "Job", name, job)
        self._job.kubectl("delete", "job", old, "--wait=false", "--ignore-not-found")


class ElasticJob(Peer):
    """Two bare pods. The first has the rendezvous store, so only the second is ever taken away."""

    title = "elastic torchrun"
    _serial = 0

    @property
    def _newest(self) -> str:
        return f"{self.name}-{self._serial}"

    def start(self) -> None:
        self._add_pod(SAFE_NODE)
        super().start()

    def scale(self, workers: int) -> None:
        self.workers = workers
        if workers == WORKERS:
            self._add_pod(DOOMED_NODE)
        else:
            self._job.kubectl("delete", "pod", self._newest, "--wait=false")

    def evict(self, rank: int) -> None:
        self._evict(self._newest)
        self._add_pod(DOOMED_NODE)

    def _add_pod(self, node: str) -> None:
        self._serial += 1
        store = self._address(f"{self.name}-1")
        pod = self._pod("elastic_worker", f"{MIN_WORKERS}:{WORKERS}", store)
        place = {"hostname": self._newest, "nodeSelector": {HOSTNAME: node}}
        self._create("v1", "Pod", self._newest, pod | place)
