"""A value from a Secret never reaches status, whatever its variable is called."""

from tests.e2e.jobs import ClusterJob

BY_KEY, BY_SECRET = "purple-walrus", "orange-narwhal"


def test_an_error_that_quotes_values_from_secrets_has_them_hidden(cluster):
    for name, value in (("one", BY_KEY), ("whole", BY_SECRET)):
        cluster.kubectl("create", "secret", "generic", name, f"--from-literal=PLACE={value}")
    job = ClusterJob(cluster, "discreet").create(
        cluster.shared_dir,
        workers=1,
        env=[{"name": "SPOT", "valueFrom": {"secretKeyRef": {"name": "one", "key": "PLACE"}}}],
        envFrom=[{"secretRef": {"name": "whole"}}],
        data={"train": [{"uri": f"/missing/{BY_KEY}/{BY_SECRET}.txt"}]},
    )
    status = job.wait("the job to fail", lambda status: status.phase == "Failed")
    assert "/missing/***/***.txt: no such file" in status.rounds[0].message
    told = status.to_json() + str(job.events())
    assert (BY_KEY in told, BY_SECRET in told) == (False, False)
