"""The trainer beside its peers, on CPUs.

    python -m benchmarks.trainer [ROW ...] [--turns 100] [--repeats 3]

benchmarks/README.md gives the method of each row.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean, median

from benchmarks import gauges
from benchmarks.interleaving import beside_peer
from benchmarks.product import train
from benchmarks.report import Result, Target, machine, measure_all, publish
from benchmarks.timing import in_turns, median_step, ratio_margin
from benchmarks.workload import CHAT_TOKENS, Workload, llama

MEGABYTE = 10**6

SMALL = llama(layers=4, width=256, heads=4, feed_forward=688, vocabulary=4096)
SPEED = Workload(SMALL, sequence_length=256, rows=6, steps=14)
SHORT_CHATS = Workload(SMALL, sequence_length=2048, rows=32, steps=8, data="unpacked chats")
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


def in_milliseconds(
    what: str, ours: list[float], beside: str, theirs: list[float], target: Target
) -> Result:
    """The result of paired times, in seconds."""
    margin = ratio_margin(ours, theirs)
    return Result(what, 1000 * fmean(ours), beside, 1000 * fmean(theirs), "ms", target, margin)


def step_time(turns: int, workload: Workload = SPEED) -> Iterator[Result]:
    ours, theirs = beside_peer(workload, "bare_fsdp2", turns)
    what, beside = "Step time, every step logged", "a bare FSDP2 loop"
    yield in_milliseconds(what, ours, beside, theirs, Target(at_most=1.03))


def cost_of_checks(turns: int, workload: Workload = SPEED) -> Iterator[Result]:
    run = train(replace(workload, steps=4 * (turns + 1)), gauges.checks_in_turns)
    # The first turn, of three steps, warms up.
    ours, theirs = (
        [fmean(run.readings[side][first + 2 * turn :][:2]) for turn in range(turns)]
        for side, first in (("checked", 1), ("unchecked", 2))
    )
    what = "Step time with suspect steps and numerics by layer"
    yield in_milliseconds(what, ours, "the same without", theirs, Target(at_most=1.01))


def throughput(turns: int, workload: Workload = SPEED) -> Iterator[Result]:
    ours, theirs = beside_peer(replace(workload, strategy="none"), "hugging_face", turns)
    yield Result(
        what="Throughput, `strategy: none`, 2 ranks",
        ours=workload.tokens_per_step / fmean(ours),
        beside="Hugging Face Trainer (DDP)",
        theirs=workload.tokens_per_step / fmean(theirs),
        unit="tokens/s",
        target=Target(at_least=1),
        margin=ratio_margin(theirs, ours),
    )


def padding(repeats: int, workload: Workload = SHORT_CHATS) -> Iterator[Result]:
    tight = replace(workload, sequence_length=CHAT_TOKENS)
    sides = in_turns(lambda: train(workload).step_ends, lambda: train(tight).step_ends, repeats)
    ours, theirs = (workload.rows / median_step(runs, warm_up=2) for runs in sides)
    what = f"Unpacked short chats at length {workload.sequence_length:,}"
    yield Result(what, ours, f"length {CHAT_TOKENS}", theirs, "chats/s", Target(at_least=0.8))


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
        help="step, checks, throughput, padding, memory, bytes or checkpoint",
    )
    parser.add_argument(
        "--turns", type=int, default=100, help="turns of each side of step, checks and throughput"
    )
    parser.add_argument(
        "--repeats", type=int, default=3, help="runs of each side of the other rows"
    )
    args = parser.parse_args()
    rows = {
        "step": partial(step_time, args.turns),
        "checks": partial(cost_of_checks, args.turns),
        "throughput": partial(throughput, args.turns),
        "padding": partial(padding, args.repeats),
        "memory": peak_memory,
        "bytes": bf16_bytes,
        "checkpoint": partial(checkpoint_pause, args.repeats),
    }
    if unknown := [name for name in args.rows if name not in rows]:
        parser.error(f"there is no row {unknown[0]}: choose from {', '.join(rows)}")
    if args.repeats < 1 or args.turns < 2:
        parser.error("--repeats must be at least 1, and --turns at least 2")
    results = measure_all({name: rows[name] for name in args.rows or rows})
    return publish(results, machine("torch", "transformers", "accelerate"))


if __name__ == "__main__":
    sys.exit(main())
