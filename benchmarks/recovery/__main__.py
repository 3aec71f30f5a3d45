"""Recovery on the local cluster, beside the same trainer under a plain Indexed Job.

    python -m benchmarks.recovery [PART ...] [--minutes 10] [--repeats 3] [--seed 0]

The faults of `goodput` count toward the repeats of `pause`. docs/benchmarks.md gives the method.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import mean, median

from benchmarks.recovery.faults import Kind, Trial
from benchmarks.recovery.timeline import STAGES
from benchmarks.report import Result, Target, machine, measure_all, publish
from tests.cluster.local_cluster import LocalCluster

PARTS = ("goodput", "pause")
PAUSED_BY = (Kind.SCALE_DOWN, Kind.EVICTION, Kind.CRASH)
PEER = "an Indexed Job, made anew at once"


def goodput(trial: Trial, minutes: int) -> Iterator[Result]:
    span = trial.one_fault_a_minute(minutes)
    runs = [(job.timeline(), span.ends[job]) for job in trial.jobs]
    lengths = [(end - timeline.began) / 60 for timeline, end in runs]
    ours, theirs = (100 * timeline.goodput(end) for timeline, end in runs)
    what = f"Goodput, {minutes} faults in {lengths[0]:.1f} min"
    beside = f"{PEER}, in {lengths[1]:.1f} min"
    yield Result(what, ours, beside, theirs, "%", Target(at_least=90, of_ours=True))
    yield Result("`mptj_goodput_ratio`", 100 * span.own_goodput, "our goodput above", ours, "%")
    ours, theirs = (60 * len(timeline.kept(end)) / (end - timeline.began) for timeline, end in runs)
    yield Result("Steps kept", ours, PEER, theirs, "a minute")


def pause(trial: Trial, repeats: int) -> Iterator[Result]:
    trial.until_each_kind(PAUSED_BY, repeats)
    for kind in PAUSED_BY:
        sides = [trial.pauses(job, kind) for job in trial.jobs]
        ours, theirs = (median(pauses[0].seconds for pauses in side) for side in sides)
        what = f"Pause for {kind}, median of {len(sides[0])}"
        yield Result(what, ours, PEER, theirs, "s", Target(at_most=0.2))
        in_all = [median(sum(p.seconds for p in pauses) for pauses in side) for side in sides]
        if in_all != [ours, theirs]:
            what = f"The same for {kind}, with the pause to take in a new pod"
            yield Result(what, in_all[0], PEER, in_all[1], "s")


def breakdown(trial: Trial) -> str:
    """Means, which unlike medians add up."""
    columns = {
        f"{kind}, {job.name}": [pauses[0] for pauses in faults]
        for job in trial.jobs
        for kind in PAUSED_BY
        if (faults := trial.pauses(job, kind))
    }
    lines = [["Mean seconds of a pause", *columns], ["---"] * (len(columns) + 1)]
    for name, words in STAGES.items():
        means = (mean(pause.stages[name] for pause in pauses) for pauses in columns.values())
        lines.append([words, *(f"{seconds:.2f}" for seconds in means)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=" or ".join(PARTS))
    parser.add_argument("--minutes", type=int, default=10, help="length of the goodput run")
    parser.add_argument("--repeats", type=int, default=3, help="least faults of each kind")
    parser.add_argument("--seed", type=int, default=0, help="of the faults' order, time and rank")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}: choose from {', '.join(PARTS)}")
    if min(args.minutes, args.repeats) < 1:
        parser.error("--minutes and --repeats must be at least 1")
    with (
        tempfile.TemporaryDirectory(prefix="mptj-recovery-") as folder,
        LocalCluster(Path(folder), say=partial(print, file=sys.stderr)) as cluster,
    ):
        trial = Trial(cluster, args.seed)
        parts = {
            "goodput": partial(goodput, trial, args.minutes),
            "pause": partial(pause, trial, args.repeats),
        }
        rows = measure_all({name: parts[name] for name in PARTS if name in (args.parts or PARTS)})
        print(f"{breakdown(trial)}\n")
    return publish(rows, machine("torch"))


if __name__ == "__main__":
    sys.exit(main())
