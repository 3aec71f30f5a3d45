"""The reductions on the hosts are waited for while the GPU has work, logged steps included."""

from tests.null_gpu.device import counters, null_gpu
from tests.trainer import plants
from tests.trainer.harness import column, train
from tests.trainer.plants import STEP, around, plant, record
from tests.trainer.snapshots.crew import at_any_cost
from tests.trainer.training.test_unpacked_rows import write_chats

STEPS = 23


@plant
def record_host_reductions(folder):
    """The GPU is idle from a wait of the host for it until the next step is queued.

    A reduction is exposed if it is begun and waited for in one such spell.
    """
    now = {"step": 0, "waits_when_queued": 0}

    def is_idle():
        return counters()["host_waits"] > now["waits_when_queued"]

    def step(original, loop, number, share):
        now["step"] = number
        original(loop, number, share)

    def take(original, *args):
        original(*args)
        now["waits_when_queued"] = counters()["host_waits"]

    def begin(original, group, sums, maxima=()):
        wait, spell = original(group, sums, maxima), is_idle() and now["waits_when_queued"]

        def waited():
            exposed = is_idle() and spell == now["waits_when_queued"]
            record(folder, [now["step"], bool(sums), bool(maxima), exposed])
            return wait()

        return waited

    def join(original, world):
        original(world)
        world.hosts.begin_numbers = lambda *a, **k: begin(
            type(world.hosts).begin_numbers, world.hosts, *a, **k
        )

    around(STEP, step)
    around("mptj_trainer.step.queue:StepQueue.take", take)
    around("mptj_trainer.ranks.world:World.join", join)


def test_a_step_has_one_vote_and_no_reduction_is_waited_for_by_an_idle_gpu(new_spec, tmp_path):
    rows = write_chats(tmp_path / "chats.jsonl", range(5, 80, 3))
    spec = new_spec(
        data={"train": rows, "sequenceLength": 256, "packing": False},
        training={"steps": STEPS, "compile": False, "logEverySteps": None},
        precision={"mode": "bf16"},
    )
    planted = null_gpu(), *at_any_cost(), record_host_reductions(tmp_path)
    train(spec, *planted, device="cuda", ranks=2)
    assert column(spec, "step") == [10, 20, STEPS]

    steady = [rest for step, *rest in plants.recorded(tmp_path, of_rank=0) if 3 < step < STEPS]
    assert not any(exposed for *_, exposed in steady)
    assert steady.count([True, True, False]) == STEPS - 4, "a vote has sums and maxima"
    assert steady.count([True, False, False]) == 2, "each logged step is confirmed"
    assert [False, True, False] in steady, "the snapshots' agreement"
