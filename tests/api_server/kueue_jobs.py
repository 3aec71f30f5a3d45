"""What the tests of jobs under Kueue share."""

QUEUED = {"workers": 2, "pools": ["h100"], "scheduling": {"queue": "research"}}


def says(job, words):
    return job.until(words, lambda status: any(words in each.message for each in status.conditions))


def workloads(kueue):
    return [each["metadata"]["name"] for each in kueue.harness.get(kueue.url())["items"]]
