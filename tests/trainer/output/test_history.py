"""A long history on a bucket."""

import json

import pytest

from mptj_api.protocol.figures import Progress, Widths
from mptj_trainer.output.sinks import history_files
from mptj_trainer.output.sinks.history import History
from mptj_trainer.output.sinks.history_files import FILE
from mptj_trainer.stores.folders import Folder

PART_BYTES = 4096
ONE_RANK = Widths(data=1, context=1, expert=1)


@pytest.fixture
def output(proxy, monkeypatch, tmp_path):
    monkeypatch.setattr(history_files, "PART_BYTES", PART_BYTES)
    return Folder.at(f"s3://runs/{tmp_path.name}")


def log(history, steps, loss=1):
    for step in steps:
        progress = Progress(step=step, total_steps=1000, loss=loss)
        history.add(progress, evaluated=False, layout=ONE_RANK, precision="bf16")
        if step % 10 == 0:
            history.flush()


def losses(output):
    lines = map(json.loads, output.read(FILE).splitlines())
    return [(line["step"], line["loss"]) for line in lines]


def test_uploads_stay_small_and_there_is_one_file_at_the_end(proxy, output):
    history = History(output, 0)
    log(history, range(1, 301))
    assert max(request.sent for request in proxy.requests) < 2 * PART_BYTES
    history.close()
    assert output.size(FILE) > 20 * PART_BYTES
    assert (output.names(), losses(output)) == ([FILE], [(step, 1) for step in range(1, 301)])


def test_a_users_file_that_is_named_like_a_part_stays(output):
    name, content = "history/1700000000.jsonl", b'{"step": 3}\n'
    output.write(name, content)
    history = History(output, 0)
    log(history, range(1, 101))
    history.close()
    assert (output.read(name), losses(output)) == (content, [(step, 1) for step in range(1, 101)])


def test_a_resume_drops_the_later_lines_of_any_part(output):
    log(History(output, 0), range(1, 101))
    resumed = History(output, 55)
    log(resumed, range(56, 81), loss=2)
    resumed.close()
    assert losses(output) == [(step, 1 if step <= 55 else 2) for step in range(1, 81)]


def test_a_join_that_is_cut_short_repeats_no_line(proxy, output):
    log(history := History(output, 0), range(1, 61))
    proxy.refuses = lambda request: "delete" in request.query
    with pytest.raises(PermissionError):
        history.close()
    proxy.refuses = lambda _: False
    History(output, 60).close()
    assert (output.names(), losses(output)) == ([FILE], [(step, 1) for step in range(1, 61)])
