"""What a rank repeats, what it must not, and how it counts the time. The clock is a stand-in."""

import errno
from functools import partial
from types import SimpleNamespace

import pytest
from botocore import exceptions as boto
from gcsfs.retry import HttpError
from s3fs.errors import translate_boto_error

from mptj_api.errors import BadInputError
from mptj_trainer.data.files.opening import open_stored
from mptj_trainer.output.fence import Fence
from mptj_trainer.stores import failures, outages
from mptj_trainer.stores.backends import disks
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.run_folder import RUN_FILE


@pytest.fixture
def clock(monkeypatch):
    """This process waits as a rank does. Each pause first runs the next of `clock.meanwhile`."""

    def sleep(seconds):
        clock.meanwhile.pop(0)()
        clock.now += seconds

    clock = SimpleNamespace(now=1.0, meanwhile=[], monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(outages, "time", clock)
    monkeypatch.setattr(outages, "_patience", outages._Patience(slow_seconds=30, proven=[""]))
    return clock


def fail(*_):
    raise OSError(errno.ESTALE, "Stale file handle")


def test_a_long_write_that_always_fails_at_its_end_counts_in_full(clock):
    def write():
        clock.now += 120
        if clock.meanwhile:
            outages.watched("file", writing=True)(fail)()

    waits = []
    clock.meanwhile = [lambda: waits.append(outages.longest_wait())] * 4
    outages.patiently(write)
    assert [wait.seconds for wait in waits[1:]] == pytest.approx([120, 240, 360], abs=1)


def test_a_retry_that_the_client_draws_out_is_still_a_wait(clock):
    def call():
        if clock.meanwhile:
            fail()
        clock.now += 20
        return outages.longest_wait()

    clock.meanwhile = [lambda: None]
    assert "Stale" in outages.ask("file", call).message


def test_a_file_that_is_replaced_during_an_outage_is_not_spliced(clock, tmp_path):
    (path := tmp_path / "data.txt").write_text("AAAAAAAA")
    with open_stored(str(path)) as file:
        clock.meanwhile = [lambda: None, partial(path.write_text, "BBBBBBBBB")]
        file._file.read = fail
        assert file.read(4) == b"AAAA"
        file._file.read = fail
        with pytest.raises(RuntimeError, match="was replaced"):
            file.read(4)


def test_a_fence_that_could_not_be_written_does_not_later_replace_its_successor(
    clock, tmp_path, monkeypatch
):
    def next_round():
        monkeypatch.setattr(disks, "create", create)
        Fence.put_up(output, "job", 3)

    output, create, clock.meanwhile = Folder.at(str(tmp_path)), disks.create, [next_round]
    monkeypatch.setattr(disks, "create", fail)
    with pytest.raises(BadInputError, match="taken over"):
        outages.patiently(partial(Fence.put_up, output, "job", 2))


def test_a_worker_whose_mount_is_late_waits_if_the_job_has_trained(clock, tmp_path):
    (output := Folder.at(str(tmp_path / "lead"))).write(RUN_FILE, b"{}")
    fence = Fence(Folder.at(str(tmp_path / "own")), Fence.put_up(output, "job", 1).mark)
    clock.meanwhile = [partial(output.local_path.rename, fence.output.local_path)]
    fence.prove_shared(0, has_trained=True)
    assert not clock.meanwhile


def test_a_range_past_the_end_of_a_file_in_a_bucket_is_empty(clock, s3):
    (folder := Folder.at("s3://runs/short")).write("file", b"1234")
    assert (folder.read("file", 2, 9), folder.read("file", 7, 9)) == (b"34", b"")


@pytest.mark.parametrize(
    "error",
    [
        boto.ProfileNotFound(profile="tpyo"),
        boto.SSLError(endpoint_url="https://store", error="[SSL: CERTIFICATE_VERIFY_FAILED]"),
        translate_boto_error(boto.ClientError({"Error": {"Code": "PermanentRedirect"}}, "Get")),
        HttpError({"code": 400, "message": "Invalid bucket name"}),
        OSError(errno.ENOTSUP, "Operation not supported"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_mistake_in_the_settings_is_waited_for_only_where_they_have_worked(error):
    waits = [failures.may_pass(error, writing=True, proven=proven) for proven in (False, True)]
    assert waits == [False, True]
