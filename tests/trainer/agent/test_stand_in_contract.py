"""What the operator relies on in an agent, asked of the real one and of the tests' stand-in."""

import asyncio
import signal

import pytest

from mptj_api.protocol.down import Remedies, Roster, Settings
from mptj_api.protocol.up import Activity, Report
from mptj_api.reasons import Reason
from tests.api_server.agents import Agent, Run
from tests.cluster.machine.daemon import free_ports
from tests.trainer.agent.test_pod_agent import Pod
from tests.trainer.harness import planting

ENDLESS = 10**6


class RealAgent:
    """The pod's agent over real ranks. Its loop runs only while the test waits for something."""

    def __init__(self, spec, folder):
        self._pod, self._runner = Pod(folder, spec), asyncio.Runner()
        self._pod.task = self._runner.get_loop().create_task(self._pod.agent.run())
        self.until(lambda _: True)

    def take(self, roster):
        self._pod.write_roster(roster.to_json())

    def terminate(self):
        signal.raise_signal(signal.SIGTERM)

    def until(self, holds):
        return self._runner.run(self._pod.report(holds))

    def ready(self):
        return self._runner.run(self._pod.ready())

    def exit(self):
        return self._runner.run(self._pod.exit())

    def close(self):
        self._pod.task.cancel()
        self._runner.run(asyncio.wait([self._pod.task]))
        self._runner.close()


class StandIn:
    """It too takes steps only while the test waits for something."""

    def __init__(self, spec, _folder):
        self._agent = Agent(Run(spec), spec.precision.mode)

    def take(self, roster):
        self._agent.take(roster, 0)

    def terminate(self):
        self._agent.terminate(0)

    def until(self, holds):
        self._step_until(lambda: holds(self._agent.report))
        assert self._agent.exit_code is None, "An agent that has exited serves no report."
        return self._agent.report

    def ready(self):
        return self._agent.busy

    def exit(self):
        self._step_until(lambda: self._agent.exit_code is not None)
        return self._agent.exit_code, self._agent.report

    def close(self):
        pass

    def _step_until(self, holds):
        for _ in range(100):
            if holds():
                return
            self._agent.run.tick(0)
        raise AssertionError(f"The stand-in got no further than {self._agent.report}")


@pytest.fixture
def steps():
    return ENDLESS


@pytest.fixture(params=[StandIn, RealAgent])
def agent(request, new_spec, steps, tmp_path):
    with planting(()):
        agent = request.param(new_spec(training={"steps": steps}), tmp_path)
        yield agent
        agent.close()


def roster(number, **fields):
    (port,) = free_ports(1)
    alone = {"size": 1, "rank": 0, "lead_address": "127.0.0.1", "lead_port": port}
    settings = Settings(snapshots=False)  # The stand-in takes none.
    return Roster(round=number, settings=settings, **alone | fields)


def train(agent, number, **fields):
    """Returns the round's roster, and a report from after its first logged step."""
    given = roster(number, **fields)
    agent.take(given)
    return given, agent.until(lambda report: report.round == number and report.progress)


def end(agent, given, **flags):
    agent.take(given.but(**flags))
    return agent.until(lambda report: report.round == given.round and report.ending)


def test_a_roster_is_taken_up_with_its_remedies_and_the_pod_is_ready(agent):
    assert (agent.until(lambda _: True), agent.ready()) == (Report(), False)
    _, report = train(agent, 3, remedies=Remedies(micro_batch_size=1, full_checkpointing=True))
    setup = report.setup
    assert (setup.micro_batch_size, setup.activation_checkpointing) == (1, "full")
    assert (setup.precision, setup.resumed_from_step, setup.total_steps) == ("fp32", 0, ENDLESS)
    assert (report.ending, report.checkpoint, agent.ready()) == (None, None, True)
    assert report.startup_seconds > 0


def test_a_stop_saves_the_last_step_and_the_next_round_resumes_from_it(agent):
    first, _ = train(agent, 1)
    stopped = end(agent, first, stop=True)
    assert (stopped.ending.round, stopped.ending.reason) == (1, Reason.STOPPED)
    assert (stopped.checkpoint.step, stopped.ending.echo) == (stopped.step, False)
    assert (stopped.activity, agent.ready()) == (Activity.IDLE, False)

    _, resumed = train(agent, 2)
    assert resumed.setup.resumed_from_step == resumed.checkpoint.step == stopped.step


def test_an_abort_saves_nothing_and_takes_no_blame(agent):
    first, _ = train(agent, 1)
    report = end(agent, first, abort=True)
    assert (report.ending.reason, report.ending.echo) == (Reason.ABORTED, True)
    assert (report.checkpoint, agent.ready()) == (None, False)


def test_a_worker_that_waits_for_its_peers_is_ready_and_stops_with_nothing_to_save(agent):
    first = roster(1, size=2)
    agent.take(first)
    agent.until(lambda report: report.round == 1)
    assert agent.ready()
    report = end(agent, first, stop=True)
    assert (report.ending.reason, report.ending.echo) == (Reason.STOPPED, False)
    assert (report.step, report.checkpoint) == (None, None)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [("stop", Reason.STOPPED), ("abort", Reason.ABORTED), ("stop abort", Reason.STOPPED)],
)
def test_a_round_that_is_ending_when_its_roster_arrives_never_begins(agent, flags, reason):
    report = end(agent, roster(1), **dict.fromkeys(flags.split(), True))
    assert (report.ending.reason, report.ending.echo) == (reason, True)
    assert report.but(ending=None) == Report(round=1)


def test_a_new_round_replaces_a_live_one_whose_roster_is_then_ignored(agent):
    first, _ = train(agent, 1)
    _, began = train(agent, 2)
    assert (began.setup.resumed_from_step, began.ending) == (0, None)

    agent.take(first.but(abort=True))
    seen = agent.until(lambda _: True)
    later = agent.until(lambda report: report.ending or report.step > seen.step + 20)
    assert (later.round, later.ending) == (2, None)


def test_a_report_keeps_only_the_checkpoint_of_the_round_before(agent):
    first, _ = train(agent, 1)
    saved = end(agent, first, stop=True).checkpoint
    report = end(agent, roster(2), abort=True)
    assert report.but(ending=None) == Report(round=2, checkpoint=saved)


def test_sigterm_saves_the_last_step_and_exits_cleanly(agent):
    train(agent, 1)
    agent.terminate()
    code, last = agent.exit()
    assert (code, last.ending.reason, last.checkpoint.step) == (0, Reason.STOPPED, last.step)


def test_sigterm_before_any_round_exits_cleanly(agent):
    agent.terminate()
    assert agent.exit() == (0, Report())


def test_sigterm_between_rounds_exits_cleanly_however_the_last_ended(agent):
    aborted = end(agent, roster(1), abort=True)
    agent.terminate()
    assert agent.exit() == (0, aborted)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_exit_aborts_the_round_whatever_round_it_names(agent, number):
    agent.take(roster(2, size=2))
    agent.until(lambda report: report.round == 2)
    agent.take(roster(number, exit=True))
    code, last = agent.exit()
    assert (code, last.round, last.ending.reason) == (1, 2, Reason.ABORTED)


@pytest.mark.parametrize(("flag", "code"), [("stop", 0), ("abort", 1)])
def test_the_exit_code_tells_how_the_last_round_ended(agent, flag, code):
    first = roster(1)
    ended = end(agent, first, **{flag: True})
    agent.take(first.but(exit=True))
    assert agent.exit() == (code, ended)


@pytest.mark.parametrize("steps", [3])
def test_a_completed_run_is_saved_and_the_agent_exits_unasked(agent):
    agent.take(roster(1))
    code, last = agent.exit()
    assert (code, last.ending.reason, last.activity) == (0, Reason.COMPLETED, Activity.IDLE)
    assert last.step == last.progress.step == last.checkpoint.step == 3
