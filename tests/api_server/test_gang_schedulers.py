"""Our objects and their lifecycle. Kueue's and Volcano's controllers are played by the test."""

from mptj_api.status import Phase
from mptj_operator.resources.schedulers import volcano
from mptj_operator.runtime import kube

KUEUE_API = "kueue.x-k8s.io/v1beta2"
KUEUE_FINALIZER = "kueue.x-k8s.io/managed"


def test_kueue_gets_a_whole_group_and_its_quota_back(tenant, harness, reinstall):
    harness.define(KUEUE_API, "Workload", {"type": "object"})
    reinstall(gangScheduler="kueue")
    tenant.nodes(3)
    workloads = kube.path(KUEUE_API, "workloads", tenant.namespace)
    # Kueue's webhook gates the pods; here the template does.
    gate = {"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}}
    job = tenant.submit(workers=2, minWorkers=1, scheduling={"queue": "research"}, podTemplate=gate)

    def admit(size):
        def gated():
            pods = [pod for pod in job.pods() if pod["spec"].get("schedulingGates")]
            return len(pods) == size and pods

        pods = [pod["metadata"] for pod in job.eventually("a gated group", gated)]
        (group,) = {pod["labels"]["kueue.x-k8s.io/pod-group-name"] for pod in pods}
        assert f"kubectl describe workload {group}" in job.says("Queued").message
        workload = {"apiVersion": KUEUE_API, "kind": "Workload", "metadata": {"name": group}}
        harness.request("POST", workloads, workload)
        for pod in pods:
            assert pod["labels"]["kueue.x-k8s.io/queue-name"] == "research"
            assert pod["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == str(size)
            lift = {
                "metadata": {"finalizers": [KUEUE_FINALIZER]},
                "spec": {"schedulingGates": None},
            }
            harness.request("PATCH", job.pod_url(pod["name"]), lift)
        return group, pods

    def released(group, pods):
        job.eventually("the Workload to go", lambda: not harness.get(f"{workloads}/{group}"))
        for pod in pods:
            harness.request("PATCH", job.pod_url(pod["name"]), {"metadata": {"finalizers": None}})

    first = admit(2)
    job.trains(2)
    job.edit(workers=3)
    released(*first)
    second = admit(3)
    assert job.trains(3).rounds[0].steps_lost == 0

    # As the garbage collector does, which takes a while to learn of a new kind.
    harness.request("DELETE", job.url)
    harness.request("DELETE", kube.pod_path(tenant.namespace))
    released(*second)


def test_volcano_gets_a_pod_group_that_follows_the_job(tenant, harness, reinstall):
    reinstall(gangScheduler="volcano", defaultQueue="shared")
    nodes = tenant.nodes(2)
    job = tenant.submit(workers=2, pools=["h100"])
    assert "not installed" in job.says("PodRefused").message
    assert not job.pods()

    types = {"minMember": "integer", "queue": "string", "priorityClassName": "string"}
    fields = {name: {"type": kind} for name, kind in types.items()}
    harness.define(volcano.API_VERSION, "PodGroup", {"type": "object", "properties": fields})
    pods = job.eventually("the pods", lambda: len(pods := job.pods()) == 2 and pods)
    (name,) = {pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] for pod in pods}
    url = kube.path(volcano.API_VERSION, "podgroups", tenant.namespace, name)
    assert harness.get(url)["spec"] == {"minMember": 2, "queue": "shared"}

    job.edit(minWorkers=1)
    job.eventually("a smaller gang", lambda: harness.get(url)["spec"]["minMember"] == 1)
    for pod, node in zip(pods, nodes, strict=True):
        assert pod["spec"]["schedulerName"] == "volcano"
        binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": node}}
        harness.request("POST", f"{job.pod_url(pod['metadata']['name'])}/binding", binding)
    job.trains(2)

    job.edit(suspend=True)
    job.reaches(Phase.SUSPENDED)
    job.eventually("the PodGroup to go", lambda: not harness.get(url))
