"""The release's own code reads what today's writes, and today's reads what a later one may."""

import json

import pytest
import yaml
from pydantic import ValidationError
from pydantic.alias_generators import to_camel

from mptj_api.crd import custom_resource_definition
from mptj_api.protocol import Activity, Assignment, Ending, Optimisation, Remedies, Report, Roster
from mptj_api.reasons import Reason
from mptj_api.recovery import Ledger, Outcome, decide
from mptj_api.spec import RecoverySpec
from mptj_api.status import Cause
from tests.compatibility import release
from tests.unit.operator.world import make_job, training

ENDING = {"round": 1, "reason": "Crashed", "time": 1.0, "message": "It broke."}
SETUP = {
    "precision": "bf16",
    "microBatchSize": 1,
    "activationCheckpointing": "none",
    "resumedFromStep": 0,
    "totalSteps": 9,
}


def as_the_release_reads(model, records):
    imports = "from mptj_api.protocol import *; from mptj_api.status import *"
    reading = f"[{model}.model_validate(each).to_dict() for each in given]"
    return release.evaluate(imports, reading, [record.to_dict() for record in records])


def defaults(schema, path="spec"):
    """All that the API server fills in, by path."""
    found = {path: schema["default"]} if "default" in schema else {}
    children = schema.get("properties", {}) | {
        key: schema[key] for key in ("items", "additionalProperties") if key in schema
    }
    for name, child in children.items():
        found |= defaults(child, f"{path}.{name}")
    return found


def spec_schema(crd):
    return crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]


def test_the_released_operator_reads_every_reason_and_activity():
    endings = [Ending.model_validate(ENDING).but(reason=reason) for reason in Reason]
    reports = [Report(ending=ending) for ending in endings]
    reports += [Report(activity=activity) for activity in Activity]
    theirs = as_the_release_reads("Report", reports)
    assert [each["ending"]["reason"] for each in theirs[: len(endings)]] == [
        Ending.stand_ins.get(reason, reason) for reason in Reason
    ]
    assert [Report.model_validate_json(report.to_json()) for report in reports] == reports


def test_the_released_operator_reads_a_status_with_any_cause():
    status = training(2, workers=2).status
    causes = [Cause(ending=Ending.model_validate(ENDING).but(reason=reason)) for reason in Reason]
    statuses = [status.but(current=status.current.but(cause=cause)) for cause in causes]
    assert {each["round"] for each in as_the_release_reads("JobStatus", statuses)} == {1}


def test_the_crd_fills_in_nothing_that_the_released_operator_would_refuse():
    (path,) = (release.checkout() / "crds").iterdir()
    theirs = defaults(spec_schema(yaml.safe_load(path.read_text())))
    assert theirs["spec.recovery.maxFailures"] == 3
    assert defaults(spec_schema(custom_resource_definition())) == theirs


def test_the_released_agent_takes_whatever_a_user_may_change_under_it():
    """`recovery` is the one part that reaches the workers and can change during a run."""
    fields = RecoverySpec.model_fields
    changed = {to_camel(name): 1 + (field.default or 1) for name, field in fields.items()}
    changed |= {"snapshots": False, "preflight": False, "stragglers": "report"}
    spec = Assignment.spec_for_workers(make_job(recovery=changed).spec)
    assignment = Assignment(name="a", namespace="b", uid="c", device="cpu", spec=spec)
    reading = "Assignment.model_validate(given).job_spec().recovery.to_dict()"
    theirs = release.evaluate("from mptj_api.protocol import *", reading, assignment.to_dict())
    assert theirs.items() <= changed.items()


def test_the_released_agent_follows_a_roster_with_todays_remedies():
    remedies = Remedies(micro_batch_size=2, unstaged_saves=True, without=list(Optimisation))
    roster = Roster(round=1, size=1, rank=0, lead_address="a", lead_port=1, remedies=remedies)
    (theirs,) = as_the_release_reads("Roster", [roster])
    assert theirs["remedies"]["microBatchSize"] == 2


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"reason": "Teleported"}, Reason.UNKNOWN),
        ({"reason": "Evicted", "laterReason": "Teleported"}, Reason.EVICTED),
        ({"reason": "Crashed", "laterReason": "Stalled"}, Reason.STALLED),
    ],
)
def test_a_later_releases_report_is_read_as_far_as_it_is_known(fields, reason):
    later = {"round": 1, "step": 7, "activity": "dreaming", "mood": "fine"}
    later |= {"ending": ENDING | fields, "setup": SETUP | {"precision": "fp4"}}
    report = Report.model_validate_json(json.dumps(later))
    assert (report.step, report.activity, report.setup) == (7, Activity.UNKNOWN, None)
    assert (report.ending.reason, report.ending.message) == (reason, "It broke.")


@pytest.mark.parametrize(
    "fields",
    [{"activity": 5}, {"ending": ENDING | {"reason": None}}, {"setup": SETUP | {"totalSteps": -1}}],
)
def test_a_malformed_report_is_still_refused(fields):
    with pytest.raises(ValidationError):
        Report.model_validate_json(json.dumps(fields))


def test_an_unknown_reason_is_counted_and_blames_no_node():
    ending = Ending.model_validate(ENDING | {"reason": "Teleported"})
    outcomes = [Outcome(ending, "worker", "node")]
    decision = decide(make_job().spec, Ledger(), outcomes, checkpoint_step=0, setup=None)
    ledger = decision.ledger
    assert (decision.verdict, ledger.failures, ledger.suspect_nodes) == ("retry", 1, [])
