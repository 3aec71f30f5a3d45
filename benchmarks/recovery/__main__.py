"""Recovery on the local cluster, beside the same trainer under an Indexed Job and elastic torchrun.

    python -m benchmarks.recovery [PART ...] [--minutes 10] [--repeats 3] [--seed 0]

The faults of `goodput` and `node` count toward the repeats of `pause`. benchmarks/README.md gives
the method.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import mean, median

from benchmarks.recovery.faults import Kind, Trial
from benchmarks.recovery.jobs import HOSTNAME, SAFE_NODE, Contender, OperatorJob
from benchmarks.recovery.peers import ElasticJob, PlainJob
from benchmarks.recovery.timeline import STAGES
from benchmarks.report import Result, Target, machine, measure_all, publish
from tests.cluster.local_cluster import LocalCluster

PARTS = ("goodput", "node", "pause", "step")
PAUSED_BY = (Kind.SCALE_DOWN, Kind.EVICTION, Kind.CRASH)
SIDES = (OperatorJob, PlainJob, ElasticJob)
TIMED_STEPS = 30


def beside_peers(
    what: str, figures: list[float], unit: str, *targets: Target | None
) -> Iterator[Result]:
    """Figures are in the order of `SIDES`, and targets in that of the peers."""
    for peer, theirs, target in zip(SIDES[1:], figures[1:], (*targets, None, None), strict=False):
        yield Result(what, figures[0], peer.title, theirs, unit, target)


def steps_redone(trial: Trial, kind: Kind) -> Iterator[Result]:
    sides = [trial.blows(side, kind) for side in SIDES]
    worst = [max(float(blow.pauses[0].steps_redone) for blow in blows) for blows in sides]
    what = f"Steps redone after {kind}, worst of {len(sides[0])}"
    yield from beside_peers(what, worst, "steps", Target(at_most=2, of_ours=True))


def goodput(trial: Trial, minutes: int, *, lose_nodes: bool = False) -> Iterator[Result]:
    ends = trial.one_fault_a_minute(minutes, lose_nodes=lose_nodes)
    runs = [(job.timeline(), ends[job]) for job in trial.jobs]
    lengths = [(end - run.began) / 60 for run, end in runs]
    cold = [100 * run.goodput(run.began, end) for run, end in runs]
    warm = [100 * run.goodput(run.began_training, end) for run, end in runs]
    kept = [60 * len(run.kept(end)) / (end - run.began) for run, end in runs]
    own = 100 * trial.ours.own_goodput(ends[trial.ours])
    lost = f", {len(trial.blows(OperatorJob, Kind.LOST_NODE))} of them lost nodes," * lose_nodes
    what = f"Goodput, {minutes} faults{lost} in {lengths[0]:.1f} min"
    target = Target(at_least=95 if lose_nodes else 97, of_ours=True)
    yield Result(what, cold[0], "`mptj_goodput_ratio`", own, "%", target)
    for peer, theirs, length in zip(SIDES[1:], cold[1:], lengths[1:], strict=True):
        beside = f"{peer.title}, in {length:.1f} min"
        yield Result("The same", cold[0], beside, theirs, "%", Target(at_least=1))
    yield from beside_peers("The same, from the first step", warm, "%")
    yield from beside_peers("Steps kept", kept, "a minute")


def node(trial: Trial, minutes: int) -> Iterator[Result]:
    yield from goodput(trial, minutes, lose_nodes=True)
    sides = [trial.blows(side, Kind.LOST_NODE) for side in SIDES]
    worst = [max(blow.pauses[0].end - blow.start for blow in blows) for blows in sides]
    what = f"From a power cut to the end of the next step, worst of {len(sides[0])}"
    yield from beside_peers(what, worst, "s", Target(at_most=10, of_ours=True))
    yield from steps_redone(trial, Kind.LOST_NODE)


def pause(trial: Trial, repeats: int) -> Iterator[Result]:
    trial.until_each_kind(PAUSED_BY, repeats)
    for kind in PAUSED_BY:
        sides = [trial.blows(side, kind) for side in SIDES]
        own = [median(blow.pauses[0].seconds for blow in blows) for blows in sides]
        what = f"Pause for {kind}, median of {len(sides[0])}"
        yield from beside_peers(what, own, "s", Target(at_most=0.15))
        in_all = [median(sum(p.seconds for p in b.pauses) for b in blows) for blows in sides]
        if in_all != own:
            yield from beside_peers("The same, with the pause to take in a new pod", in_all, "s")
    yield from steps_redone(trial, Kind.CRASH)


def step(trial: Trial) -> Iterator[Result]:
    def milliseconds(job: Contender) -> float:
        try:
            job.start()
            job.settle(0, steps=TIMED_STEPS + 2)
            return 1000 * job.timeline().step_seconds()
        finally:
            job.stop()

    trial.stop()
    ours = milliseconds(OperatorJob(trial.cluster, "step-with"))
    theirs = milliseconds(OperatorJob(trial.cluster, "step-without", recovery={"snapshots": False}))
    what = f"Step time with snapshots, mean of {TIMED_STEPS}"
    yield Result(what, ours, "without", theirs, "ms", Target(at_most=1.02))


def breakdown(trial: Trial) -> str:
    """Means, which unlike medians add up."""
    lines = [["Mean seconds of a pause", *STAGES.values()], ["---"] * (len(STAGES) + 1)]
    for side in SIDES:
        for kind in (*PAUSED_BY, Kind.LOST_NODE):
            if blows := trial.blows(side, kind):
                means = (mean(blow.pauses[0].stages[name] for blow in blows) for name in STAGES)
                lines.append([f"{kind}, {side.title}", *(f"{seconds:.2f}" for seconds in means)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=" or ".join(PARTS))
    parser.add_argument("--minutes", type=int, default=10, help="length of each goodput run")
    parser.add_argument("--repeats", type=int, default=3, help="least faults of each kind")
    parser.add_argument("--seed", type=int, default=0, help="of the faults' order, time and rank")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}: choose from {', '.join(PARTS)}")
    if min(args.minutes, args.repeats) < 1:
        parser.error("--minutes and --repeats must be at least 1")
    values = {"operator": {"replicas": 1, "nodeSelector": {HOSTNAME: SAFE_NODE}}}
    with (
        tempfile.TemporaryDirectory(prefix="mptj-recovery-") as folder,
        LocalCluster(Path(folder), values=values, say=partial(print, file=sys.stderr)) as cluster,
    ):
        trial = Trial(cluster, args.seed)
        parts: dict[str, Callable[[], Iterator[Result]]] = {
            "goodput": partial(goodput, trial, args.minutes),
            "node": partial(node, trial, args.minutes),
            "pause": partial(pause, trial, args.repeats),
            "step": partial(step, trial),
        }
        rows = measure_all({name: parts[name] for name in PARTS if name in (args.parts or PARTS)})
        print(f"{breakdown(trial)}\n")
    return publish(rows, machine("torch"))


if __name__ == "__main__":
    sys.exit(main())
