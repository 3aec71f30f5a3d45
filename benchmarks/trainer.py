"""The trainer beside its peers, on CPUs.

    python -m benchmarks.trainer [ROW ...] [--repeats 5]

docs/benchmarks.md gives the method of each row.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks import gauges
from benchmarks.peer_launch import run_peer
from benchmarks.product import train
from benchmarks.report import Result, Target, machine, measure_all, publish
from benchmarks.timing import in_turns, median_step
from benchmarks.workload import Workload, llama

MEGABYTE = 10**6

SMALL = llama(layers=4, width=256, heads=4, feed_forward=688, vocabulary=4096)
SPEED = Workload(SMALL, sequence_length=256, rows=6, steps=14)
LOGITS = Workload(
    llama(layers=4, width=128, heads=4, feed_forward=344, vocabulary=128_256),
    sequence_length=1024,
    rows=2,
    steps=1,
    ranks=1,
)
BYTES = Workload(SMALL, sequence_length=256, rows=2, steps=1)
SAVES = Workload(
    llama(layers=6, width=512, heads=8, feed_forward=1376, vocabulary=4096),
    sequence_length=64,
    rows=2,
    steps=15,
    checkpoint_every_steps=4,
)


def step_seconds(workload: Workload, peer: str, repeats: int) -> list[float]:
    """Our median step and the peer's, over the warm steps of all runs."""
    sides = in_turns(lambda: train(workload).step_ends, lambda: run_peer(peer, workload), repeats)
    return [median_step(runs, warm_up=2) for runs in sides]


def step_time(repeats: int, workload: Workload = SPEED) -> Iterator[Result]:
    ours, theirs = step_seconds(workload, "bare_fsdp2", repeats)
    what = "Step time, every step logged"
    yield Result(what, ours * 1000, "a bare FSDP2 loop", theirs * 1000, "ms", Target(at_most=1.03))


def cost_of_checks(repeats: int, workload: Workload = SPEED) -> Iterator[Result]:
    """Within one run, since two runs differ by more than the checks cost."""
    run = train(replace(workload, steps=80 * repeats), gauges.checks_in_turns)
    ours, theirs = (1000 * median(run.readings[side][2:]) for side in ("checked", "unchecked"))
    what = "Step time with suspect steps and numerics by layer"
    yield Result(what, ours, "the same without", theirs, "ms", Target(at_most=1.01))


def throughput(repeats: int, workload: Workload = SPEED) -> Iterator[Result]:
    seconds = step_seconds(replace(workload, strategy="none"), "hugging_face", repeats)
    ours, theirs = (workload.tokens_per_step / each for each in seconds)
    what, beside = "Throughput, `strategy: none`, 2 ranks", "Hugging Face Trainer (DDP)"
    yield Result(what, ours, beside, theirs, "tokens/s", Target(at_least=1))


def peak_memory(workload: Workload = LOGITS) -> Iterator[Result]:
    ours, theirs = (
        train(workload, gauges.resident_peak, *more).readings["peak_bytes"][0] / MEGABYTE
        for more in ((), (gauges.full_logits,))
    )
    what = f"Peak memory, vocabulary of {workload.sizes['vocab_size']:,}"
    yield Result(what, ours, "the same with full logits", theirs, "MB", Target(at_most=0.6))


def bf16_bytes(workload: Workload = BYTES) -> Iterator[Result]:
    planted = gauges.activations, gauges.gathers
    runs = [train(replace(workload, mode=mode), *planted) for mode in ("bf16", "fp32")]
    for what, name, most in (
        ("Activations in BF16", "activation_bytes", 0.6),
        ("All-gathers of a step in BF16", "gathered_bytes", 0.5),
    ):
        ours, theirs = (run.readings[name][0] / MEGABYTE for run in runs)
        yield Result(what, ours, "FP32", theirs, "MB", Target(at_most=most))


def checkpoint_pause(repeats: int, workload: Workload = SAVES) -> Iterator[Result]:
    every = workload.checkpoint_every_steps
    assert every is not None
    sides = in_turns(
        lambda: train(workload, gauges.pauses),
        lambda: train(workload, gauges.pauses, gauges.synchronous_saves),
        repeats,
    )
    periodic = workload.steps // every
    ours, theirs = (
        1000 * median(pause for run in runs for pause in run.readings["pause_seconds"][:periodic])
        for runs in sides
    )
    beside = "a synchronous save"
    yield Result("Pause for a checkpoint", ours, beside, theirs, "ms", Target(at_most=0.2))
    ours, theirs = (
        1000 * median_step((run.step_ends[every - 2 :: every] for run in runs), warm_up=1)
        for runs in sides
    )
    yield Result(f"A checkpoint and {every} steps", ours, beside, theirs, "ms")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help="step, checks, throughput, memory, bytes or checkpoint",
    )
    parser.add_argument("--repeats", type=int, default=5, help="runs of each side of a timed row")
    args = parser.parse_args()
    rows = {
        "step": partial(step_time, args.repeats),
        "checks": partial(cost_of_checks, args.repeats),
        "throughput": partial(throughput, args.repeats),
        "memory": peak_memory,
        "bytes": bf16_bytes,
        "checkpoint": partial(checkpoint_pause, (args.repeats + 1) // 2),
    }
    if unknown := [name for name in args.rows if name not in rows]:
        parser.error(f"there is no row {unknown[0]}: choose from {', '.join(rows)}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    results = measure_all({name: rows[name] for name in args.rows or rows})
    return publish(results, machine("torch", "transformers", "accelerate"))


if __name__ == "__main__":
    sys.exit(main())
