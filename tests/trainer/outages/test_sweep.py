"""Each storage call of a short run fails once, through saves, a prune, a resume and an export.

An undisturbed run lists its calls, each known by the code that makes it and by its file. They are
shuffled and dealt out to a few runs. One that a run does not reach goes to the next.
"""

import errno
import inspect
import itertools
import os
import random
import re
import threading
import zlib
from collections import Counter, defaultdict
from functools import partial

import pytest

from mptj_api.reasons import Reason
from mptj_trainer.stores.folders import Folder
from tests.cluster.machine.waiting import wait_for
from tests.trainer import plants
from tests.trainer.harness import checkpoint_steps, curve, play_round
from tests.trainer.outages import storage_calls

SEED = 1
RUNS = int(os.environ.get("MPTJ_SWEEP_RUNS", "2"))
NEVER = 10**6
SAME_CALLS_EACH_TIME = [
    plants.set_attribute(f"mptj_trainer.{name}", value)
    for name, value in {
        "data.sampling.rows:_IN_TURN_SECONDS": NEVER,
        "output.owner:RENEW_SECONDS": NEVER,
        "output.sinks.history:UPLOAD_SECONDS": NEVER,
        "output.sinks.history:_APPEND_SECONDS": NEVER,
        "stores.outages:_LONGEST_PAUSE_SECONDS": 0,
        "stores.outages:_FIRST_PAUSE_SECONDS": 0,
    }.items()
]


def caller():
    frame, lines = inspect.currentframe(), []
    while frame := frame.f_back:
        if "mptj_trainer" in frame.f_code.co_filename:
            lines.append((frame.f_code.co_qualname, frame.f_lineno))
    return f"{zlib.crc32(str(lines).encode()):08x}"


@plants.plant
def failing(root, output, label, chosen, lose_reply, log):
    counts, made = Counter(), defaultdict(list)

    def patiently(original, call):
        """A retry counts its calls from where the first try began, so each keeps its name."""
        own = made[threading.get_ident()]
        before = len(own)

        def attempt():
            counts.subtract(own[before:])
            del own[before:]
            return call()

        return original(attempt)

    def is_chosen(site, name, path):
        path = re.sub("[0-9a-f]{32}", "X", path.replace(output, "OUTPUT"))
        call = f"{label} rank {plants.rank()} {site} {name} {path}"
        counts[call] += 1
        made[threading.get_ident()].append(call)
        plants.record(log, call := f"{call} #{counts[call]}")
        return call in chosen and not chosen.remove(call)

    def gate(name, path, call):
        if "RANK" not in os.environ or not is_chosen(caller(), name, path):
            return call()
        if lose_reply:
            call()
        raise OSError(errno.EIO, os.strerror(errno.EIO), path)

    def fault_for(site, method, url):
        return is_chosen(site, method, url) and ("lose" if lose_reply else "500")

    def save(original, checkpointer, *args):
        original(checkpointer, *args)
        checkpointer.wait()  # Or which lines of history a save flushes would be a race.

    def create(original, target):
        if plants.rank():  # Or which rank's calls make a checkpoint's folder would be a race.
            wait_for("the lead's folder", partial(os.access, target.parent, os.F_OK), interval=0.01)
        return original(target)

    plants.around("mptj_trainer.stores.backends.disks:create", create)
    plants.around("mptj_trainer.stores.outages:patiently", patiently)
    plants.around("mptj_trainer.output.checkpoints.checkpointer:Checkpointer.save", save)
    if root.startswith("s3://"):
        storage_calls.on_s3(caller, fault_for)
    else:
        storage_calls.on_disk(root, gate)


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    """A folder, and the plants that reach it."""
    if request.param == "disk":
        return Folder.at(str(tmp_path / "volume")), []
    planted = [request.getfixturevalue("through_proxy"), storage_calls.no_retries_in_the_client()]
    return Folder.at("s3://runs/sweep"), planted


def outcome(spec):
    output = Folder.at(spec.output.uri)
    model = {name: (output / "model").read(name) for name in (output / "model").names()}
    return curve(spec), model, checkpoint_steps(spec), output.names()


@pytest.mark.timeout(300 * RUNS)
def test_every_call_may_fail_or_lose_its_reply(new_spec, store, tmp_path):
    root, planted = store
    root.write("data/text.txt", " ".join(map(str, range(300))).encode())
    numbers = itertools.count()

    def run(chosen=(), lose_reply=False):
        name = f"output-{next(numbers):04d}"
        (log := tmp_path / name).mkdir()
        spec = new_spec(
            data={"train": [{"uri": f"{root.uri}/data"}], "cacheUri": None},
            training={"steps": 4},
            output={"uri": f"{root.uri}/{name}", "checkpointEverySteps": 2, "keepCheckpoints": 1},
        )
        fail = partial(failing, root.uri, name, chosen=set(chosen), lose_reply=lose_reply, log=log)
        play = partial(play_round, spec, *planted, *SAME_CALLS_EACH_TIME, job="job")
        (first,) = play(fail("first"), plants.stop_after(2), ranks=2)
        assert first.ending.reason is Reason.STOPPED, first.ending
        (second,) = play(fail("second"), number=2, last_checkpoint=first.checkpoint)
        assert (second.ending.reason, second.warning) == (Reason.COMPLETED, None), second.ending
        assert second.setup.resumed_from_step == first.checkpoint.step
        return outcome(spec), set(plants.recorded(log))

    expected, calls = run()
    assert ([line[0] for line in expected[0]], expected[2]) == ([1, 2, 3, 4], [4])
    for part in (
        "data/text.txt",
        "cache",
        "manifest.json",
        "history.jsonl",
        "shard-00001",
        "model",
    ):
        assert any(part in call for call in calls), part
    for lose_reply in (False, True):
        waiting = random.Random(SEED + lose_reply).sample(sorted(calls), len(calls))
        while chosen := waiting[: len(calls) // RUNS + 10]:
            found, made = run(chosen, lose_reply)
            assert found == expected
            failed = made.intersection(chosen)
            assert failed, f"These calls are never made: {chosen}"
            waiting = [call for call in waiting if call not in failed]
