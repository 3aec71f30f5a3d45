"""Followers and their reader, on histories that are written here."""

import json
from unittest import mock

import pytest

from mptj_api.errors import BadInputError
from mptj_trainer.output.sinks import history_files
from mptj_trainer.output.sinks.history import History
from mptj_trainer.output.sinks.history_files import FILE
from mptj_trainer.output.sinks.reading import HistoryReader
from mptj_trainer.output.sinks.trackers import followers
from mptj_trainer.output.sinks.trackers.base import TrackedRun
from mptj_trainer.stores.folders import Folder
from tests.cluster.machine.waiting import wait_for
from tests.trainer.output.test_history import log
from tests.trainer.trackers import servers


def tracked(output, scratch, fence=1):
    spec = {"training": {"steps": fence}}
    return TrackedRun(
        id="a",
        name="a",
        output=str(output),
        fence=fence,
        fence_file=FILE,
        scratch=str(scratch),
        spec=spec,
    )


def follow(tracker, run):
    channel = mock.Mock(stop_requested=False)
    return followers.Followers([tracker], run, channel), channel


def test_only_whole_lines_and_measured_numbers_are_read(tmp_path):
    reader = HistoryReader(Folder.at(str(tmp_path)))
    assert reader.read() == []
    start = {"step": 0, "loss": None, "learning_rate": 0, "eval_losses": {"a.b": 2}, "time": 5}
    line = json.dumps({"step": 1, "loss": None, "tokens_per_second": 3, "precision": "bf16"})
    (tmp_path / FILE).write_text(f"{json.dumps(start)}\n[]\n\0\0\n{line[:9]}")
    (first,) = reader.read()
    assert (first.time, first.numbers, first.nulls) == (5, {"eval_losses/a.b": 2}, set())
    with (tmp_path / FILE).open("a") as file:
        file.write(f"{line[9:]}\n")
    (second,) = reader.read()
    assert (second.step, second.numbers, second.nulls) == (1, {"tokens_per_second": 3}, {"loss"})


def test_tensorboard_follows_a_history_in_parts_on_a_bucket(s3, monkeypatch, tmp_path):
    from mptj_trainer.output.sinks.trackers import tensorboard

    monkeypatch.setattr(history_files, "PART_BYTES", 4096)
    monkeypatch.setattr(tensorboard, "OBJECT_BYTES", 4096)
    output = Folder.at(f"s3://runs/{tmp_path.name}")

    def play(fence, resumed, batches):
        history, reader = History(output, resumed), HistoryReader(output)
        files = tensorboard.connect(tracked(output.uri, tmp_path, fence), output)
        for steps in batches:
            log(history, steps, loss=fence)
            files.send(reader.read())
        log(history, [steps[-1] + 1], loss=fence)
        history.close()
        files.send(reader.read())

    play(1, 0, [range(1, 31), range(31, 71)])
    play(2, 25, [range(26, 31), range(31, 51), range(51, 61)])
    stored = output / "tensorboard"
    fences = [int(name.split(".")[3]) for name in stored.names() if stored.size(name)]
    assert (set(fences), len(fences) > 1) == ({2}, True)
    for name in stored.names():
        (tmp_path / name).write_bytes(stored.read(name))
    curve = servers.tensorboard_curve(servers.tensorboard_reader(tmp_path), "loss")
    assert curve == [(step, 1 if step <= 25 else 2) for step in range(1, 62)]


def test_a_follower_that_fails_is_warned_of_once_and_catches_up(tmp_path, monkeypatch):
    monkeypatch.setattr(followers, "FIRST_PAUSE_SECONDS", 0.01)
    log(History(Folder.at(str(tmp_path)), 0), range(1, 11))
    (tmp_path / "tensorboard").touch()
    following, channel = follow("tensorboard", tracked(tmp_path, tmp_path))
    wait_for("a warning", lambda: channel.warn.called, interval=0.02)
    (tmp_path / "tensorboard").unlink()
    wait_for("events", lambda: list(tmp_path.glob("tensorboard/*")), interval=0.02)
    following.close(finished=True)
    ((warning,), _), *others = channel.warn.call_args_list
    assert "Training goes on, and it is tried again" in warning
    assert (str(tmp_path / "tensorboard") in warning, others) == (True, [])
    curve = servers.tensorboard_curve(servers.tensorboard_reader(tmp_path / "tensorboard"), "loss")
    assert curve == [(step, 1) for step in range(1, 11)]


def test_a_follower_that_has_lost_its_fence_writes_nothing(tmp_path):
    log(History(Folder.at(str(tmp_path)), 0), range(1, 11))
    following, channel = follow("tensorboard", tracked(tmp_path, tmp_path).but(fence_file="gone"))
    following.close(finished=True)
    assert "a later round has taken it over" in channel.warn.call_args[0][0]
    assert not (tmp_path / "tensorboard").exists()


def test_mlflow_needs_an_address(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(BadInputError, match="MLFLOW_TRACKING_URI is not set"):
        followers.require_clients(["tensorboard", "mlflow"])


def test_wandb_online_resumes_and_gets_each_step_once(tmp_path, monkeypatch):
    monkeypatch.setattr(followers, "STOP_SECONDS", 60)
    output = Folder.at(str(tmp_path))
    with servers.wandb_stand_in() as (url, lines, seen):
        monkeypatch.setenv("WANDB_BASE_URL", url)
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        for fence, steps in ((1, range(1, 11)), (2, range(6, 21))):
            log(History(output, steps[0] - 1), steps, loss=fence)
            following, channel = follow("wandb", tracked(tmp_path, tmp_path, fence))
            following.close(finished=fence == 2)
            assert channel.warn.call_args_list == []
            assert seen["exit_code"] == 2 - fence
    rows = [(row["_step"], row["loss"]) for row in map(json.loads, lines)]
    assert rows == [(step, 1 if step <= 10 else 2) for step in range(1, 21)]
    assert {upsert["name"] for upsert in seen["upserts"]} == {"a"}
    assert json.loads(seen["upserts"][-1]["config"])["training"]["value"] == {"steps": 2}
    assert not (tmp_path / ".netrc").exists()
