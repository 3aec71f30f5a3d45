"""Pods that the cluster's own rules refuse, or hold up."""

import json

from tests.cluster.machine.waiting import wait_for

API = "admissionregistration.k8s.io/v1"


def freeze(tenant, pod):
    """A real policy that refuses every pod of the namespace."""
    name = {"metadata": {"name": tenant.namespace}, "apiVersion": API}
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods"],
    }
    check = {"expression": f"request.namespace != '{tenant.namespace}'", "message": "frozen"}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]}
    binding = {"policyName": tenant.namespace, "validationActions": ["Deny"]}
    for kind, spec in (("Policy", policy), ("PolicyBinding", binding)):
        body = name | {"kind": f"ValidatingAdmission{kind}", "spec": spec}
        tenant.kubectl("create", "-f", "-", input=json.dumps(body))
    probe = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": pod["spec"]}

    def refused():
        trial = ("create", "--dry-run=server", "-f", "-")
        return "frozen" in tenant.kubectl(*trial, input=json.dumps(probe), check=False).stderr

    wait_for("the policy to take effect", refused)


def test_a_replacement_that_a_policy_refuses_is_waited_for(tenant):
    tenant.nodes(2)
    job = tenant.submit(workers=2)
    members = job.trains(2).current.members
    freeze(tenant, job.pods()[0])
    job.kill(members[1].name, exitCode=137)
    assert "frozen" in job.says("PodRefused").message
    tenant.kubectl("delete", "validatingadmissionpolicy", tenant.namespace)
    assert [ended.reason for ended in job.trains(2, after=1).rounds] == ["Crashed"]


def test_only_a_pod_that_has_had_a_round_gets_the_whole_grace_period(tenant, harness):
    """The nodes' kubelets are silent, so the pods stay as they were deleted."""

    def graces():
        return [pod["metadata"].get("deletionGracePeriodSeconds") for pod in job.pods()]

    nodes = tenant.nodes(2)
    job = tenant.submit(workers=1)
    job.trains(1)
    harness.kubelet.obstacle = lambda pod: {"phase": "Pending"}
    job.edit(workers=2)
    job.eventually("a spare on a node", lambda: len(job.holding()) == 2)
    for node in nodes:
        harness.lose_node(node)
    job.edit(suspend=True)
    job.eventually("both to be deleted", lambda: all(graces()))
    assert (min(graces()), max(graces())) == (3, 300)
