"""Workers that last from round to round, each at a loopback address of its own."""

import asyncio
import itertools
import time
import uuid
from pathlib import Path

from mptj_api.protocol.down import Assignment, Roster
from mptj_trainer.agent.worker import Worker
from mptj_trainer.ranks.channel import HAND_OVER
from mptj_trainer.snapshot_buffers.buffers import LABEL_BYTES
from tests.cluster.machine.daemon import free_ports
from tests.trainer import plants
from tests.trainer.harness import planting
from tests.trainer.plants import around, plant


@plant
def at_every_step():
    """Whatever it costs, so that a test knows which snapshot is the newest."""
    around(
        "mptj_trainer.loop.snapshots:Snapshots.after_step",
        lambda _original, snapshots, step, capture, _: snapshots.take_now(step, capture),
    )


def at_any_cost():
    """The usual path, which begins one whenever the last is over."""
    pace = "mptj_trainer.output.snapshots.pace"
    return [plants.set_attribute(f"{pace}:{share}", 1e9) for share in ("BUDGET", "_DUTY")]


@plant
def asked_to_stop_before(step):
    def wrapper(original, loop, number, share):
        while number == step and plants.rank() == 0 and not loop.world.channel.stop_requested:
            time.sleep(0.01)
        return original(loop, number, share)

    around(plants.STEP, wrapper)


class Crew:
    """The operator's part is played here. Agents run only while the test waits for something."""

    def __init__(self, spec, *planted, ranks=1, device="cpu"):
        self.spec, self.heard, self._planted = spec, [], planted
        self._assignment = Assignment.of(
            spec.but(gpus_per_worker=ranks),
            name="test",
            namespace="default",
            uid=uuid.uuid4().hex,
            device=device,
        )
        self._runner, self._rounds = asyncio.Runner(), itertools.count(1)
        self._addresses, self._on_event = {}, lambda _: None
        self._rosters = {}
        (self.port,) = free_ports(1)

    def hire(self, count):
        workers = [Worker(self._assignment, self._hear) for _ in range(count)]
        for worker in workers:
            self._addresses[worker] = f"127.0.0.{len(self._addresses) + 2}"
        return workers

    def play(
        self,
        workers,
        *planted,
        stop_at=None,
        stop=None,
        holders=(),
        hear=None,
        settings=None,
        snapshots=True,
        **more_of_roster,
    ):
        """The lead's report. `stop` is called before step `stop_at`; by default it hands over."""
        peers = [self._addresses[worker] for worker in workers]
        settings = settings or self._assignment.settings
        roster = Roster(
            round=next(self._rounds),
            size=len(workers),
            rank=0,
            lead_address=peers[0],
            lead_port=free_ports(1)[0],
            peers=peers,
            settings=settings.but(snapshots=settings.snapshots and snapshots),
            snapshot_port=self.port,
            holders=[self._addresses[worker] for worker in holders],
        ).but(**more_of_roster)

        def on_event(event):
            if hear:
                hear(event)
            if stop_at and event.step == stop_at - 1:
                (stop or (lambda: workers[0].stop(HAND_OVER)))()

        async def follow(rank, worker):
            mirrored = [(rank + 1) % len(workers)] if len(workers) > 1 else []
            self._rosters[worker] = roster.but(rank=rank, mirrored_peers=mirrored)
            await worker.follow(self._rosters[worker])
            await worker.wait()
            if worker.report.ending.reason not in ("Completed", "Stopped"):
                for peer in workers:
                    peer.abort()

        self.heard, self._on_event = [], on_event
        planted += (asked_to_stop_before(stop_at),) if stop_at else ()
        self.wait_for(*itertools.starmap(follow, enumerate(workers)), planted=planted)
        return workers[0].report

    def edit(self, worker, settings):
        """That worker's roster gets other settings, in the same round."""
        return self.in_background(worker.follow(self._rosters[worker].but(settings=settings)))

    def wait_for(self, *awaitables, planted=()):
        async def wait():
            return await asyncio.wait_for(asyncio.gather(*awaitables), 500)

        with planting((*self._planted, *planted)):
            return self._runner.run(wait())

    def in_background(self, coroutine):
        return self._runner.get_loop().create_task(coroutine)

    def lose(self, *workers):
        for worker in workers:
            self.wait_for(worker.holder.close())
            worker.holder.buffers.release()

    def warnings(self):
        return [event.warning for event in self.heard if event.warning]

    def close(self):
        self.lose(*self._addresses)
        self._runner.close()

    def _hear(self, event):
        self.heard.append(event)
        self._on_event(event)


def flip_a_bit(worker, name):
    """In that file of the worker's newest snapshot."""
    buffers = worker.holder.buffers
    label = max((each for each in buffers.labels() if each.name == name), key=lambda e: e.snapshot)
    with Path(buffers.find(label.snapshot, name).path).open("r+b") as file:
        file.seek(place := LABEL_BYTES + label.size * 3 // 4)
        (byte,) = file.read(1)
        file.seek(place)
        file.write(bytes([byte ^ 1]))
