"""What a release has stored opens, whole, in every later one. Never edit `released/`."""

import json
import shutil
from pathlib import Path

import pytest

from mptj_api.spec.loading import load_manifests
from mptj_api.status import JobStatus
from tests.trainer import plants
from tests.trainer.harness import history, train

RELEASED = sorted(Path(__file__).with_name("released").iterdir())
each_release = pytest.mark.parametrize("release", RELEASED, ids=lambda folder: folder.name)


@each_release
def test_a_stopped_run_goes_on_as_its_own_release_would_have(release, tmp_path, monkeypatch):
    """`output/` stopped at step 3 on two ranks; `finished.jsonl` is the whole run's history."""
    monkeypatch.chdir(shutil.copytree(release, tmp_path / release.name))
    (job,) = load_manifests(Path("job.yaml"))
    before = history(job.spec)

    claims = plants.set_attribute("mptj_api.uris:CLAIMS_DIR", str(tmp_path))
    no_tokenizing = plants.fault_in(
        "mptj_trainer.data.cache.token_cache:TokenCache.create", "raise"
    )
    run = train(job.spec, claims, no_tokenizing)

    assert (run.heard("setup")[0].resumed_from_step, run.heard("warning")) == (3, [])
    after = history(job.spec)
    assert after[:3] == before
    expected = map(json.loads, Path("finished.jsonl").read_text().splitlines())
    for line, wanted in zip(after, expected, strict=True):
        assert line["loss"] == pytest.approx(wanted["loss"], abs=2e-3)
        assert (line["tokens"], line["loss_scale"]) == (wanted["tokens"], wanted["loss_scale"])


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@each_release
def test_a_running_jobs_status_is_read_whole(release):
    stored = json.loads((release / "status.json").read_text())
    assert stored["rounds"]
    assert holds(JobStatus.model_validate(stored).to_dict(), stored)
