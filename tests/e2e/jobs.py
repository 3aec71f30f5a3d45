"""A job on the local cluster, as the API server shows it."""

import json
import os
import shutil
import signal
from pathlib import Path

from mptj_api import names, uris
from mptj_api.spec import JobSpec
from mptj_api.status import JobStatus
from mptj_operator.runtime import kube
from tests.cluster.images import REPOSITORY
from tests.cluster.local_cluster import OPERATOR_NAMESPACE, SHARED_CLAIM
from tests.cluster.machine.waiting import wait_for
from tests.trainer.harness import spec_fields

PATIENCE_SECONDS = 240
_PLANTS = ("tests/e2e/bad_node.py", "tests/trainer/plants.py", "tests/trainer/training/flips.py")


def operator_pods(cluster):
    return cluster.get(kube.pod_path(OPERATOR_NAMESPACE))["items"]


def leading_operator(cluster):
    """Return the pod of the operator's leader, if there is a leader."""
    lease = cluster.get(kube.path("coordination.k8s.io/v1", "leases", OPERATOR_NAMESPACE, "mptj"))
    holder = (lease["spec"].get("holderIdentity") or "").partition("_")[0]
    return next((pod for pod in operator_pods(cluster) if pod["metadata"]["name"] == holder), None)


class ClusterJob:
    def __init__(self, cluster, name, namespace="default"):
        self.cluster, self.name, self.namespace = cluster, name, namespace

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", self.namespace, *arguments, **options).stdout

    def create(self, claim_folder, workers=2, env=(), fault=None, **changes):
        """A small job on CPU workers, paced by `planted.py` until `hurry`.

        `fault` is a function of `bad_node.py`.
        """
        self.planted = claim_folder / f"{self.name}-planted"
        self.planted.mkdir()
        self.planted.chmod(0o777)
        shutil.copy(Path(__file__).with_name("planted.py"), self.planted / "sitecustomize.py")
        path = f"{uris.mount_path(SHARED_CLAIM)}/{self.planted.name}"
        output = f"pvc://{SHARED_CLAIM}/{self.name}"
        env = [{"name": "PYTHONPATH", "value": path}, *env]
        if fault:
            env.append({"name": "PLANTED_FAULT", "value": f"{fault.__module__}:{fault.__name__}"})
            for module in _PLANTS:
                (self.planted / module).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(REPOSITORY / module, self.planted / module)
        fields = spec_fields(
            output, f"{output}/cache", workers=workers, pools=["cpu"], env=env, **changes
        )
        head = {"apiVersion": names.API_VERSION, "kind": names.KIND}
        self._manifest = head | {"metadata": {"name": self.name}, "spec": fields}
        self.apply()
        spec = JobSpec.model_validate(fields)
        self.spec = spec.but(output=spec.output.but(uri=str(claim_folder / self.name)))
        """As seen from the host."""
        return self

    def apply(self):
        self.kubectl("apply", "-f", "-", input=json.dumps(self._manifest))

    def hurry(self):
        (self.planted / "hurry").touch()

    def status(self):
        found = self.cluster.get(kube.job_path(self.namespace, self.name))
        return JobStatus.model_validate(found.get("status", {}))

    def pods(self):
        selector = f"{names.JOB_LABEL}={self.name}"
        return self.cluster.get(kube.pod_path(self.namespace), labelSelector=selector)["items"]

    def events(self):
        path = kube.path("v1", "events", self.namespace)
        return self.cluster.get(path, fieldSelector=f"involvedObject.name={self.name}")["items"]

    def patch(self, **spec):
        self.kubectl("patch", "mptj", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod}/eviction"
        self.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))

    def freeze_rank(self, pod):
        """Stop a pod's rank, and wait until that ends the round.

        The stall timeout is short only meanwhile: a busy machine could trip it at any other time.
        """
        number = self.status().round
        os.kill(self.rank_pid(pod), signal.SIGSTOP)
        self.patch(recovery={"stallTimeoutSeconds": 10})
        self.wait("the stall to be found", lambda s: any(r.round == number for r in s.rounds))
        self.patch(recovery={"stallTimeoutSeconds": None})

    def wait(self, description, condition, patience=PATIENCE_SECONDS):
        """Return the first status that meets a condition. Fail if the job finishes without."""

        def met():
            status = self.status()
            assert condition(status) or not status.phase.finished, self._story()
            return status if condition(status) else None

        return wait_for(description, met, patience, interval=0.5, explain=self._story)

    def trains(self, workers, after_round):
        """Return the status once a later round of that size has taken a step."""

        def condition(status):
            training = status.current and status.current.step and not status.current.cause
            return training and status.round > after_round and status.workers == workers

        return self.wait(f"{workers} workers to train after round {after_round}", condition)

    def rank_pid(self, pod):
        """The host's id of a pod's one rank, which is the deepest of its processes."""
        pids = self.cluster.pod_pids(pod, self.namespace)

        def depth(pid):
            parent = int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])
            return 1 + depth(parent) if parent in pids else 0

        return max(pids, key=depth)

    def _story(self):
        logs = ("logs", f"--selector={names.JOB_LABEL}={self.name}", "--prefix", "--tail=25")
        return self.kubectl("describe", "mptj", self.name) + self.kubectl(*logs, check=False)
