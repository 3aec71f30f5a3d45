"""`kubectl apply` and the Python model take and refuse the same manifests."""

import json
from functools import partial, reduce

import pytest
import yaml
from pydantic import ValidationError

from mptj_api import names
from mptj_api.crd import custom_resource_definition
from mptj_api.protocol.figures import Widths
from mptj_api.spec import AnyJobSpec, Manifest
from mptj_operator.config import describe
from mptj_operator.resources.merge import merge
from mptj_operator.runtime.kube import ApiError
from tests.api_server.harness import ROOT
from tests.api_server.jobs import manifest
from tests.cluster.machine.waiting import wait_for
from tests.compatibility import release

SCRIPT = {"model": None, "data": None, "training": None, "script": {"module": "a.b"}}
EIGHT_RANKS = {"workers": 2, "gpusPerWorker": 4}
ACCEPTED = {
    "a script": SCRIPT | {"precision": {"mode": "fp16"}, "recovery": {"maxFailures": 9}},
    "the longest arguments": SCRIPT | {"script": {"path": "pvc://a/b", "args": ["x" * 1024] * 128}},
    "the least": {},
    "a pretrained model": {"model": {"preset": None, "uri": "hf://owner/name@main"}},
    "the best step": {"model": {"preset": None, "fromCheckpoint": {"uri": "/a", "step": "best"}}},
    "a step's number": {"model": {"preset": None, "fromCheckpoint": {"uri": "/a", "step": 5}}},
    "epochs": {"training": {"steps": None, "epochs": 0.5, "warmupRatio": 0.1}},
    "a plain path": {"output": {"uri": "/scratch/run:1"}},
    "minWorkers above workers": {"workers": 2, "minWorkers": 3},
    "widths that span workers": EIGHT_RANKS
    | {"sharding": {"contextParallel": 8, "expertParallel": 8}},
    "a width with minWorkers at workers": EIGHT_RANKS
    | {"minWorkers": 2, "sharding": {"contextParallel": 8}},
    "an elastic job's widths": EIGHT_RANKS
    | {"minWorkers": 1, "sharding": {"contextParallel": 4, "expertParallel": 2}},
    "experts under hybrid": EIGHT_RANKS | {"sharding": {"strategy": "hybrid", "expertParallel": 4}},
    "experts under gradOp": EIGHT_RANKS | {"sharding": {"strategy": "gradOp", "expertParallel": 8}},
    "split rows of whole copies": EIGHT_RANKS
    | {"sharding": {"strategy": "none", "contextParallel": 8, "expertParallel": 1}},
    "fp16": {"precision": {"mode": "fp16", "reduceDtype": "fp16", "lossScale": {"min": 0.5}}},
    "a fixed scale": {"precision": {"lossScale": {"dynamic": False, "initial": 0.5}}},
    "held-out data": {"data": {"eval": [], "evalFraction": 0.1}},
    "the largest mixture": {
        "data": {
            "train": [{"uri": f"/t{n}", "name": "a", "weight": n or 0.5} for n in range(256)],
            "eval": [{"uri": f"/e{n}", "name": f"e{n}"} for n in range(256)],
        }
    },
    "free-form parts": {
        "model": {"config": {"rope_scaling": {"factor": 2}}},
        "resources": {"requests": {"cpu": 2, "memory": "8Gi"}},
        "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}],
        "podTemplate": {"metadata": {"labels": {"team": "a"}}},
    },
}
BAD_FIELDS = [
    ({"wrokers": 2}, "wrokers"),
    ({"training": {"learningRte": 1}}, "learningRte"),
    ({"workers": 0}, "spec.workers"),
    ({"workers": 1025}, "spec.workers"),
    ({"workers": 1.5}, "spec.workers"),
    ({"training": None}, "training"),
    *(
        ({"model": {"preset": None, "fromCheckpoint": {"uri": "/a", "step": step}}}, "step")
        for step in ("last", -1, 1.5, 2**31)
    ),
    (SCRIPT | {"script": {"path": "s3://bucket/train.py"}}, "script.path"),
    (SCRIPT | {"script": {"module": "a; b"}}, "script.module"),
    (SCRIPT | {"script": {"module": "a", "args": ["a\0"]}}, "script.args"),
    ({"output": None}, "spec.output"),
    ({"sharding": {"contextParallel": 0}}, "contextParallel"),
    *(
        (EIGHT_RANKS | {"minWorkers": 1, "sharding": {name: 8}}, f"{name} must divide workers")
        for name in ("contextParallel", "expertParallel")
    ),
    (EIGHT_RANKS | {"sharding": {"strategy": "none", "expertParallel": 2}}, "one copy"),
    ({"training": {"learningRate": 0}}, "learningRate"),
    ({"training": {"betas": [0.9]}}, "betas"),
    ({"precision": {"mode": "int8"}}, "precision.mode"),
    ({"data": {"train": []}}, "data.train"),
    ({"data": {"train": [{"uri": "/a", "weight": 0}]}}, "weight"),
    ({"data": {"train": [{"uri": "/a", "name": "two words"}]}}, "name"),
    ({"output": {"uri": "ftp://host/run"}}, "output.uri"),
    ({"output": {"uri": "pvc://Bad_Claim/run"}}, "output.uri"),
]
BROKEN_RULES = {
    "set exactly one of preset, uri and fromCheckpoint": {"model": {"uri": "hf://owner/name"}},
    "lora needs trained weights, and a preset has none: set uri in its place": {
        "model": {"lora": {}}
    },
    "set exactly one of path and module": SCRIPT | {"script": {}},
    "set exactly one of steps and epochs": {"training": {"steps": None}},
    "set warmupSteps or warmupRatio, not both": {
        "training": {"warmupSteps": 0, "warmupRatio": 0.1}
    },
    "set eval or evalFraction, not both": {"data": {"eval": [{"uri": "/e"}], "evalFraction": 0.1}},
    "set promptField and responseField together": {"data": {"promptField": "problem"}},
    **{
        f"remove from ignoreFields the field that {name} names": {
            "data": {"promptField": "q", "responseField": "a", name: "x", "ignoreFields": ["X"]}
        }
        for name in ("textField", "promptField", "responseField", "verdictField")
    },
    "give a weight to every source in train, or to none": {
        "data": {"train": [{"uri": "/a"}, {"uri": "/b", "weight": 1}]}
    },
    "remove weight from eval, where every row counts once; a name gives a source a loss of its "
    "own": {"data": {"eval": [{"uri": "/e", "weight": 1}]}},
    "set checkpointEverySteps or checkpointEverySeconds, not both": {
        "output": {"checkpointEverySteps": 1, "checkpointEverySeconds": 1}
    },
    "set value or valueFrom, not both": {"env": [{"name": "A", "value": "", "valueFrom": {}}]},
    "min must not be above initial": {"precision": {"lossScale": {"initial": 2, "min": 4}}},
    "fallback must differ from mode": {"precision": {"fallback": "bf16"}},
    "reduceDtype fp16 needs mode fp16, whose loss scale keeps gradients in range": {
        "precision": {"reduceDtype": "fp16"}
    },
    "the fp8 settings need mode fp8: set that, or remove them": {"precision": {"fp8": {}}},
}
BROKEN_RULES |= {
    f"set exactly one of {part} and script": SCRIPT | {part: manifest()["spec"][part]}
    for part in ("model", "data", "training")
}
BROKEN_RULES |= {
    f"sharding.{name} must divide workers times gpusPerWorker or, with a lower minWorkers, "
    "gpusPerWorker. Choose such sizes or, in a new job, leave the width out": EIGHT_RANKS
    | {"sharding": {name: 3}}
    for name in ("contextParallel", "expertParallel")
}
BROKEN_RULES[
    "sharding.expertParallel must divide the ranks that hold one copy of the weights: "
    "gpusPerWorker if sharding.strategy is hybrid, and 1 if it is none"
] = EIGHT_RANKS | {"sharding": {"strategy": "hybrid", "expertParallel": 8}}
ONLY_FOR_OUR_TRAINER = {
    "precision.reduceDtype": "bf16",
    "precision.bufferDtype": "fp32",
    "precision.tf32": False,
    "precision.lossScale.dynamic": False,
    "precision.lossScale.initial": 2,
    "precision.lossScale.min": 2,
    "precision.lossScale.growthInterval": 2,
    "precision.lossScale.hysteresis": 1,
    "precision.fp8": {},
    "sharding.strategy": "none",
    "sharding.activationCheckpointing": "full",
    "sharding.cpuOffload": True,
    "sharding.contextParallel": 1,
    "sharding.expertParallel": 1,
    "output.checkpointEverySteps": 1,
    "output.checkpointEverySeconds": 1,
    "output.keepCheckpoints": 1,
    "output.keepBest": True,
    "output.reportTo": ["wandb"],
    "recovery.storageTimeoutSeconds": 1,
    "recovery.snapshots": False,
    "recovery.preflight": False,
    "recovery.stragglers": "report",
}
BROKEN_RULES |= {
    f"only mptj's own trainer obeys {path}, so remove it beside script": SCRIPT
    | merge(
        {"precision": {"mode": "fp8"}},
        reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), value),
    )
    for path, value in ONLY_FOR_OUR_TRAINER.items()
}
NO_WORKERS = "workers must be at least 1. To stop the job and free its GPUs, set spec.suspend"
NO_SWITCH = "script can't be added or removed. Delete the job and apply it again"
FROZEN = {
    "gpusPerWorker": 2,
    "model": {"config": {"hidden_size": 64}},
    "data": {"sequenceLength": 8},
    "training": {"seed": 1},
    "precision": {"mode": "fp32"},
    "sharding": {"strategy": "none"},
    "output": {"uri": "/elsewhere"},
}


def apply(harness, document):
    arguments = ("apply", "--dry-run=server", "-ojson", "-f", "-")
    return harness.plane.kubectl(*arguments, input=json.dumps(document), check=False)


@pytest.mark.parametrize("case", ACCEPTED)
def test_both_accept_and_fill_in_the_same_defaults(harness, case):
    document = manifest(**ACCEPTED[case])
    result = apply(harness, document)
    assert result.returncode == 0, result.stderr
    stored = AnyJobSpec.model_validate(json.loads(result.stdout)["spec"]).narrowed()
    assert stored == Manifest.model_validate(document).spec


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        *BAD_FIELDS,
        *((spec, text) for text, spec in BROKEN_RULES.items()),
        ({"name": "x" * 64}, "name"),
    ],
)
def test_both_refuse_and_name_the_field(harness, changes, named):
    document = manifest(**changes)
    with pytest.raises(ApiError) as answer:
        harness.try_to_create(document)
    assert answer.value.code in (400, 422)
    assert named in answer.value.message
    with pytest.raises(ValidationError) as refusal:
        Manifest.model_validate(document)
    assert named in describe(refusal.value)


def test_the_tables_cover_every_cel_rule():
    def messages(node):
        if isinstance(node, dict):
            yield from (rule["message"] for rule in node.get("x-kubernetes-validations", ()))
            node = list(node.values())
        for child in node if isinstance(node, list) else ():
            yield from messages(child)

    rules = {text.partition(" can't change")[0] for text in messages(custom_resource_definition())}
    assert rules == {*BROKEN_RULES, *FROZEN, "script", NO_SWITCH, NO_WORKERS}


def test_what_defines_the_run_is_frozen_and_the_rest_is_not(tenant):
    job = tenant.submit(suspend=True, model={"config": {"hidden_size": 32}})
    for field, value in FROZEN.items():
        with pytest.raises(ApiError, match=f"{field} can't change"):
            job.edit(**{field: value})
    job.edit(workers=2, pools=["cpu"], recovery={"maxFailures": 9}, image="example.test/other")
    job.until("the edit to be seen", lambda status: status.observed_generation == 2)
    assert NO_WORKERS in tenant.kubectl("scale", "mptj/job", "--replicas=0", check=False).stderr


def test_a_job_is_scaled_only_to_sizes_that_a_set_width_divides(tenant):
    job = tenant.submit(suspend=True, **EIGHT_RANKS, sharding={"contextParallel": 8})
    refused = tenant.kubectl("scale", "mptj/job", "--replicas=3", check=False)
    assert "sharding.contextParallel must divide" in refused.stderr
    with pytest.raises(ApiError, match="with a lower minWorkers"):
        job.edit(minWorkers=1)
    tenant.kubectl("scale", "mptj/job", "--replicas=4")
    job.until("the one edit to be seen", lambda status: status.observed_generation == 2)


def test_status_keeps_each_rounds_layout_after_the_job_ends(tenant):
    tenant.nodes(2)
    job = tenant.submit(workers=2, sharding={"contextParallel": 2})
    layout = Widths(data=1, context=2, expert=1)
    assert job.trains(2).layout == layout
    status = job.complete()
    assert (status.layout, [ended.layout for ended in status.rounds]) == (layout, [layout])


def test_a_script_is_frozen_and_cannot_give_way_to_the_trainer(tenant):
    job = tenant.submit(suspend=True, **SCRIPT)
    with pytest.raises(ApiError, match="script can't change"):
        job.edit(script={"args": ["a"]})
    with pytest.raises(ApiError, match=NO_SWITCH):
        job.edit(**manifest()["spec"], script=None)
    job.until("it to be read", lambda status: status.phase == "Suspended")


@pytest.mark.parametrize(
    "changes",
    [
        SCRIPT,
        {
            "model": {"preset": None, "fromCheckpoint": {"uri": "/a"}, "lora": {}},
            "precision": {"mode": "fp8", "fp8": {}},
        },
    ],
    ids=["script", "trainer"],
)
def test_a_job_stored_under_the_last_releases_crd_gains_defaults_and_can_be_edited(
    harness, changes
):
    group = f"{'script' if 'script' in changes else 'trainer'}.example.test"

    def kubectl(*arguments, body=None, check=True):
        text = body and json.dumps(body).replace(names.GROUP, group)
        return harness.plane.kubectl(*arguments, input=text, check=check)

    def stored():
        return json.loads(kubectl("get", *job, "-o=json").stdout)["spec"]

    (path,) = (release.checkout() / "crds").iterdir()
    old, document = yaml.safe_load(path.read_text()), manifest(**changes)
    crd, job = (
        f"crd/{names.PLURAL}.{group}",
        (f"{names.PLURAL}.{group}", document["metadata"]["name"]),
    )
    kubectl("create", "-f", "-", body=old)
    try:
        create = partial(kubectl, "apply", "-f", "-", body=document, check=False)
        wait_for("the job to be stored", lambda: not create().returncode)
        assert "snapshots" not in stored()["recovery"]

        kubectl(
            "apply",
            "--server-side",
            "--force-conflicts",
            "-f",
            "-",
            body=custom_resource_definition(),
        )
        wait_for("the new defaults", lambda: "snapshots" in stored()["recovery"])
        kubectl("apply", "-f", "-", body=manifest(**changes, workers=2))
        expected = Manifest.model_validate(manifest(**changes, workers=2)).spec
        if training := expected.training:  # The old CRD's default is stored with the job.
            expected = expected.but(training=training.but(global_batch_size=32))
        assert AnyJobSpec.model_validate(stored()).narrowed() == expected
    finally:
        kubectl("delete", crd)


def test_the_crd_fits_a_client_side_apply(harness):
    arguments = ("apply", "--dry-run=server", "-ojson", "-f", ROOT / "crds")
    annotations = json.loads(harness.plane.kubectl(*arguments).stdout)["metadata"]["annotations"]
    assert len(annotations["kubectl.kubernetes.io/last-applied-configuration"]) < 256 * 1024
