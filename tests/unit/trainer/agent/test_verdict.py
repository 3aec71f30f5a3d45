"""How a round ends on one worker, from events and a clock alone."""

import errno
import pkgutil
import signal
from importlib.util import find_spec

import pytest

from mptj_api.protocol.down import Roster
from mptj_api.protocol.up import Ending, Position, StorageWait
from mptj_api.spec import AnyJobSpec
from mptj_trainer.agent.judging.evidence import Evidence
from mptj_trainer.agent.judging.verdict import after_agent_error, after_reaping, verdict
from mptj_trainer.agent.program import SCRIPT, TRAINER
from mptj_trainer.ranks.channel import LAUNCHER, RankEvent
from mptj_trainer.ranks.faults import RankDiedError, ending_for

START = 1000
PEER_ACCESS = "CUDA error: Invalid access of peer GPU memory over nvlink"
ECHO = "[gloo/transport/tcp/pair.cc] Connection closed by peer"
FIELDS = {"script": {"module": "train"}, "output": {"uri": "out"}, "gpusPerWorker": 2}


class Round:
    """A worker of two ranks that are training. The stall timeout is the default, 300 s."""

    def __init__(self, program=TRAINER, workers=2, device="cuda", begun=True):
        spec = AnyJobSpec.model_validate(FIELDS)
        roster = Roster(round=1, size=workers, rank=0, lead_address="a", lead_port=1)
        watchdog = program.watchdog(spec.recovery, None)
        self.evidence = Evidence(spec, device, roster, watchdog, has_begun=begun)
        self.now, self._program = START, program
        for rank in range(2 * begun):
            self.hear(rank, activity="training", worked=True, warming_up=False)

    def hear(self, rank, **fields):
        self.evidence.hear(RankEvent(rank=rank, **fields))

    def fails(self, rank, text):
        self.hear(rank, ending=ending_for(RuntimeError(text), 1).but(time=self.now))

    def ends(self, rank, reason):
        self.hear(rank, ending=Ending(round=1, reason=reason, time=self.now))

    def exits(self, rank):
        self.evidence.note_hang_up(rank, self.now)

    def torchrun_tells(self, rank, exit_code):
        ending = ending_for(RankDiedError.with_exit_code(rank, exit_code), 1)
        self.hear(LAUNCHER, ending=ending.but(time=self.now))

    def after(self, seconds=0, silent=()):
        """Returns the verdict once that time has passed, with heartbeats and no work."""
        self.now += seconds
        self.evidence.watchdog.pass_time(seconds)
        for rank in self.evidence.connected_ranks - {*silent}:
            self.hear(rank)
        return verdict(self.evidence, self.now, self._program.explain)


def gist(ending):
    return ending and (ending.reason, ending.echo)


@pytest.mark.parametrize("program", [TRAINER, SCRIPT])
def test_a_programs_entry_points_exist(program):
    assert program.rank_file.is_file()
    assert find_spec(program.preload)
    for name in filter(None, (program.check_device, program.store_snapshot)):
        assert callable(pkgutil.resolve_name(name))


@pytest.mark.parametrize("then", ["exit", "abort", "stall"])
def test_a_clean_ending_counts_once_the_ranks_are_gone_or_given_up(then):
    round_ = Round()
    round_.ends(0, "Completed")
    round_.exits(0)
    round_.fails(1, ECHO)
    assert round_.after(10) is None
    if then == "exit":
        round_.exits(1)
    round_.evidence.abort_asked = then == "abort"
    assert gist(round_.after(300 * (then == "stall"))) == ("Completed", False)


def test_an_echo_waits_briefly_for_a_real_error():
    alone, joined = Round(), Round()
    for round_ in (alone, joined):
        round_.fails(0, ECHO)
        assert round_.after(0.1) is None
    joined.fails(1, "real")
    assert joined.after().message == "RuntimeError: real"
    assert gist(alone.after(0.2)) == ("Crashed", True)


@pytest.mark.parametrize("texts", [(ECHO, "real"), ("real", ECHO)])
def test_of_one_ranks_two_errors_the_real_one_counts(texts):
    round_ = Round()
    for text in texts:
        round_.fails(0, text)
    assert round_.after().message == "RuntimeError: real"


@pytest.mark.parametrize("sibling", ["dies", "lives", "echoes"])
def test_a_bad_peer_access_waits_for_a_siblings_death(sibling):
    round_ = Round()
    round_.fails(0, PEER_ACCESS)
    assert round_.after(4) is None
    if sibling == "dies":
        round_.exits(1)
        round_.torchrun_tells(1, -signal.SIGKILL)
    elif sibling == "echoes":
        round_.fails(1, ECHO)
    ending = round_.after(2 * (sibling == "lives"))
    assert (ending.bad_peer_access, ending.signal) == (
        (None, "SIGKILL") if sibling == "dies" else (True, None)
    )


@pytest.mark.parametrize(
    ("then", "message"),
    [
        ("torchrun tells", "Rank 1 was killed by SIGKILL."),
        ("torchrun goes", "A rank exited without reporting why."),
        ("time passes", "A rank exited without reporting why."),
    ],
)
def test_a_death_is_dated_from_the_closed_socket(then, message):
    round_ = Round()
    round_.exits(1)
    round_.fails(0, ECHO)
    assert round_.after(4) is None
    if then == "torchrun tells":
        round_.torchrun_tells(1, -signal.SIGKILL)
    round_.evidence.launcher_is_gone = then == "torchrun goes"
    ending = round_.after(2 * (then == "time passes"))
    assert (gist(ending), ending.message, ending.time) == (("Crashed", False), message, START)


def test_an_oom_kill_explains_a_death_but_not_an_error():
    died, raised = Round(), Round()
    died.torchrun_tells(1, -signal.SIGKILL)
    raised.fails(1, "real")
    died.evidence.oom_killed = raised.evidence.oom_killed = True
    assert (died.after().reason, died.after().host_memory) == ("OutOfMemory", True)
    assert raised.after().reason == "Crashed"


@pytest.mark.parametrize(
    ("error", "message"),
    [(None, "torchrun was killed."), (EOFError(), "torchrun did not start: EOFError()")],
)
def test_a_launcher_that_is_gone_is_a_crash(error, message):
    round_ = Round(begun=False)
    round_.evidence.launcher_is_gone, round_.evidence.launcher_error = True, error
    assert (gist(round_.after()), round_.after().message) == (("Crashed", False), message)


def test_only_a_signal_and_no_word_in_an_error_clears_the_optimisations():
    killed, raised = Round(), Round()
    killed.evidence.launcher_is_gone = True
    raised.fails(0, "CUDA error: an illegal memory access killed the kernel")
    assert killed.after().possible_culprits == []
    assert raised.after().possible_culprits == ["cudnnAttention", "expandableSegments"]


@pytest.mark.parametrize(
    ("program", "death", "words", "reason"),
    [
        (TRAINER, signal.SIGABRT, "uncorrectable ECC error", "GpuFault"),
        (TRAINER, signal.SIGKILL, "uncorrectable ECC error", "Crashed"),
        (TRAINER, signal.SIGABRT, "CUDA error: invalid device ordinal", "GpuFault"),
        (SCRIPT, signal.SIGABRT, "CUDA error: invalid device ordinal", "Crashed"),
        (SCRIPT, signal.SIGSEGV, "uncorrectable ECC error", "GpuFault"),
    ],
)
def test_an_abort_is_judged_by_its_uncaught_exception(program, death, words, reason):
    round_ = Round(program)
    round_.torchrun_tells(1, -death)
    round_.evidence.uncaught_exception = words
    ending = round_.after(1)
    assert (ending.reason, ending.time, ending.signal) == (reason, START, death.name)
    assert (words in ending.message) == (death != signal.SIGKILL)


@pytest.mark.parametrize(
    ("device", "text", "reason"),
    [
        ("cuda", "CUDA error: uncorrectable ECC error", "GpuFault"),
        ("cuda", "CUDA error: invalid device ordinal", "Crashed"),
        ("cpu", "Found no NVIDIA driver on your system", "Crashed"),
    ],
)
def test_a_script_gets_a_node_blamed_only_for_what_code_cannot_cause(device, text, reason):
    round_ = Round(SCRIPT, device=device)
    round_.fails(0, text)
    assert (round_.after().reason, round_.after().possible_culprits) == (reason, [])


@pytest.mark.parametrize(
    ("silent", "expected"), [((), ("Aborted", True)), ([1], ("Stalled", False))]
)
def test_an_abort_takes_no_blame_unless_a_rank_here_is_frozen(silent, expected):
    round_ = Round()
    assert round_.after(200, silent) is None
    round_.evidence.abort_asked = True
    assert gist(round_.after(0, silent)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        ({"begun": False}, ("Stopped", False)),
        ({"begun": False, "program": SCRIPT}, ("Aborted", True)),
        ({"begun": False, "program": SCRIPT, "workers": 1}, ("Stopped", False)),
    ],
)
def test_a_stop_ends_a_round_at_once_only_before_it_has_begun(options, expected):
    round_ = Round(**options)
    round_.evidence.stop_asked = True
    assert gist(round_.after()) == expected


def test_a_lost_peer_explains_a_stall():
    round_ = Round()
    round_.evidence.lost_peer = "10.0.0.7"
    ending = round_.after(300)
    assert (gist(ending), "10.0.0.7" in ending.message) == (("Unreachable", True), True)


@pytest.mark.parametrize(
    ("workers", "counts", "echo", "hindmost", "blamed"),
    [
        (2, (5, 4), True, 1, False),
        (1, (5, 4), False, 1, True),
        (1, (5, 5), False, 0, False),
        (1, (5,), True, None, False),
    ],
)
def test_a_stall_tells_the_hindmost_rank_if_all_answered(workers, counts, echo, hindmost, blamed):
    round_ = Round(workers=workers)
    round_.evidence.positions = [Position(rank=n, on_host=each) for n, each in enumerate(counts)]
    assert round_.after(299) is None
    ending = round_.after(1)
    assert (gist(ending), ending.time) == (("Stalled", echo), START)
    assert (ending.position and ending.position.rank) == hindmost
    assert ("Rank 1 hung" in ending.message) == blamed


def test_a_wait_for_storage_ends_the_round_at_its_timeout():
    round_ = Round()
    limit = round_.evidence.spec.recovery.storage_timeout_seconds
    round_.now += limit
    round_.hear(0, storage=StorageWait(seconds=limit - 1))
    assert round_.after() is None
    round_.hear(1, storage=StorageWait(seconds=limit, message="No bucket."))
    ending = round_.after()
    assert (ending.reason, ending.time) == ("StorageUnavailable", START)
    assert ending.message.endswith("No bucket.")


@pytest.mark.parametrize(
    ("given", "survived", "reason", "unreachable"),
    [
        ({"reason": "Completed"}, True, "Completed", []),
        ({"reason": "Aborted", "echo": True}, True, "GpuFault", []),
        ({"reason": "Crashed"}, False, "Crashed", []),
        ({"reason": "Crashed", "echo": True}, False, "Crashed", [3]),
        ({"reason": "Unreachable", "echo": True, "unreachable": [2]}, False, "Unreachable", [2]),
    ],
)
def test_reaping_adds_ranks_that_survive_and_peers_that_fail(given, survived, reason, unreachable):
    ending = Ending(round=1, time=START, **given)
    ending = after_reaping(ending, START, ranks_survived=survived, failing_peers=[3])
    assert (ending.reason, ending.unreachable) == (reason, unreachable)


@pytest.mark.parametrize(
    ("error", "reason"),
    [(OSError(errno.ENOSPC, "No space"), "StorageFull"), (MemoryError(), "Crashed")],
)
def test_the_agents_own_error_is_a_crash_unless_its_disk_is_full(error, reason):
    assert after_agent_error(error, 1).reason == reason
