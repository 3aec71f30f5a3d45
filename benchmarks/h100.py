"""The trainer on one H100, beside published figures, Hugging Face Trainer and its own FP32.

    python -m benchmarks.h100 [ROW ...] [--tiny] [--minutes 7.5]

Nothing is downloaded. benchmarks/README.md gives the method of each row.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import gauges
from benchmarks.peer_launch import PeerError, run_peer
from benchmarks.product import Measured, train
from benchmarks.report import Result, Row, Target, machine, publish_within
from benchmarks.timing import median_step
from benchmarks.workload import Workload, llama
from mptj_api.sizing.memory import Deployment
from mptj_api.spec import Mode
from mptj_api.spec.presets import PRESETS
from mptj_cli.plan import model_shape
from tests.trainer import plants

MEGABYTE = 10**6
FULL_SIZE = Workload(
    llama(layers=18, width=2048, heads=16, feed_forward=5632, vocabulary=100_352),
    sequence_length=4096,
    rows=16,
    steps=6,
    ranks=1,
    device="cuda",
    mode="bf16",
)
TINY = replace(
    FULL_SIZE,
    sizes=llama(layers=1, width=64, heads=2, feed_forward=176, vocabulary=512),
    sequence_length=128,
    rows=4,
    steps=3,
    device="cpu",
)
LONG_ROWS = replace(
    FULL_SIZE,
    sizes=PRESETS["8b"],
    sequence_length=32_768,
    rows=1,
    steps=4,
    lora=True,
    peer_saves_memory=True,
)
CUT_DOWN_MIXTURE = replace(
    FULL_SIZE,
    model_type="qwen3_moe",
    sizes=llama(layers=3, width=2048, heads=32, feed_forward=6144, vocabulary=151_936)
    | {"head_dim": 128, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
)
"""Qwen3-30B-A3B, with 3 of its 48 blocks."""
_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ONLY_IF_NAMED = ("long", "experts")
"""On a GPU these rows need minutes of their own."""
OLMO_CORE = {"bf16": 55_000, "fp8": 65_000}
"""Tokens a second on each H100, as OLMo-core publishes them for about this shape."""
NEMO_AUTOMODEL = 12_473
"""Tokens a second on one H100, as published for Llama 8B with LoRA, 32 rows of 4,096 a step."""
_MOST_FOR_ONE_RUN = 0.4
"""A share of the time, so that a run that hangs leaves some for the others."""
_ENDING_SECONDS = 10
"""For a run that is out of time to end its ranks."""
_SLOW_STEPS = 3
_CRASH_AFTER_STEPS = 30
"""Enough for snapshots to have found their pace."""
_PEER_MICRO_BATCHES = (4, 2, 1)


class Table:
    """The rows. They share one BF16 run, and one deadline."""

    def __init__(self, workload: Workload, seconds: float) -> None:
        self._workload, self._on_gpu = workload, workload.device == "cuda"
        self._deadline = time.monotonic() + seconds
        self._run_seconds = _MOST_FOR_ONE_RUN * seconds
        self._runs: dict[Workload, Measured | Exception] = {}

    def rows(self) -> dict[str, Callable[[], Iterator[Row]]]:
        """Those that matter most come first, in case time runs out."""
        return {
            "bf16": partial(self._beside_published, "bf16", 60_000),
            "memory": self._memory,
            "trainer": partial(self._beside_trainer, "BF16", self._workload),
            "fp8": partial(self._beside_published, "fp8", 72_000),
            "chats": self._packed_chats,
            "lora": self._lora,
            "crash": self._crash,
            "tf32": partial(self._beside_fp32, tf32=True, at_least=2),
            "fp32": partial(self._beside_fp32, tf32=False, at_least=4),
            # A CPU takes a minute to generate kernels, so there the model is only traced.
            "compiled-trainer": partial(
                self._beside_trainer,
                "BF16",
                self._workload,
                "inductor" if self._on_gpu else "eager",
            ),
            "long": self._long_rows,
            "experts": self._mixture,
        }

    def _beside_published(self, mode: Mode, at_least: int) -> Iterator[Row]:
        ours, target = self._speed(mode=mode), Target(at_least=at_least, of_ours=True)
        beside = "OLMo-core on H100s, published, with communication"
        yield Result(mode.upper(), ours, beside, OLMO_CORE[mode], "tokens/s", self._judged(target))

    def _packed_chats(self) -> Iterator[Row]:
        ours = self._speed(data="packed chats")
        yield Result("BF16, packed chats", ours, "our BF16 on text", self._speed(), "tokens/s")

    def _lora(self) -> Iterator[Row]:
        full_size = {"sizes": PRESETS["8b"], "rows": 32, "steps": 4} if self._on_gpu else {}
        ours, target = self._speed(lora=True, **full_size), Target(at_least=13_500, of_ours=True)
        beside = "NeMo Automodel on one H100, published"
        yield Result("8B LoRA", ours, beside, NEMO_AUTOMODEL, "tokens/s", self._judged(target))

    def _beside_fp32(self, *, tf32: bool, at_least: float) -> Iterator[Row]:
        ours, theirs = self._speed(), self._speed(mode="fp32", tf32=tf32, steps=_SLOW_STEPS)
        beside = f"our FP32 {'with' if tf32 else 'without'} TF32"
        yield Result("BF16", ours, beside, theirs, "tokens/s", self._judged(Target(at_least)))

    def _long_rows(self) -> Iterator[Row]:
        tiny = replace(self._workload, lora=True, peer_saves_memory=True)
        return self._beside_trainer("8B LoRA at 32k", LONG_ROWS if self._on_gpu else tiny)

    def _mixture(self) -> Iterator[Row]:
        sizes = self._workload.sizes | _TINY_EXPERTS
        tiny = replace(self._workload, model_type="qwen3_moe", sizes=sizes)
        return self._beside_trainer("Experts", CUT_DOWN_MIXTURE if self._on_gpu else tiny)

    def _beside_trainer(
        self, what: str, workload: Workload, backend: str | None = None
    ) -> Iterator[Row]:
        ours = self._speed(workload)
        rows, theirs = self._trainer_speed(workload, backend)
        how = "recomputing" if workload.peer_saves_memory else "default"
        how = f"compiled ({backend})" if backend else how
        beside = f"Hugging Face Trainer, `bf16=True`, {how}, micro-batch {rows}"
        target = None if backend else self._judged(Target(at_least=1.3))
        yield Result(what, ours, beside, theirs, "tokens/s", target)

    def _memory(self) -> Iterator[Row]:
        if self._on_gpu:
            run = self._run(self._workload)
            peak = run.report.progress.gpu_memory_peak_bytes
        else:  # The gauge slows the steps, so it gets a run of its own.
            run = train(self._workload, gauges.tensor_peak, timeout_seconds=self._time_left())
            peak = max(run.readings["peak_bytes"])
        setup, device = run.report.setup, self._workload.device
        plan = Deployment(run.spec, model_shape(run.spec), setup.precision, 1, 0, device)
        rows, level = setup.micro_batch_size, setup.activation_checkpointing
        planned = plan.footprint(rows, level, setup.recomputed_blocks).total
        what = f"Peak memory in BF16, micro-batch {rows}"
        target = self._judged(Target(at_least=0.9, at_most=1.1))
        yield Result(what, peak / MEGABYTE, "`mptj plan`", planned / MEGABYTE, "MB", target)

    def _crash(self) -> Iterator[Row]:
        def kill(folder: Path) -> Callable[[], None]:
            once = folder / "killed"
            return plants.fault_in(
                plants.STEP, "SIGKILL", once=once, after_calls=_CRASH_AFTER_STEPS
            )

        workload = replace(self._workload, steps=_CRASH_AFTER_STEPS + 1)
        run = train(workload, kill, timeout_seconds=self._time_left(), faults=1)
        step = median_step([run.step_ends], warm_up=1)
        last_before, first_after = run.step_ends[run.steps_before_fault - 1 :][:2]
        what = f"Pause for a crashed rank, with {run.steps_redone} steps then redone"
        yield Result(what, first_after - last_before - step, "A step", step, "s")

    def _speed(self, base: Workload | None = None, **changes: object) -> float:
        workload = replace(base or self._workload, **changes)
        return workload.tokens_per_step / median_step([self._run(workload).step_ends], warm_up=1)

    def _run(self, workload: Workload) -> Measured:
        """A run that failed fails every row that needs it, and is not tried again."""
        if workload not in self._runs:
            try:
                self._runs[workload] = train(workload, timeout_seconds=self._time_left())
            except Exception as error:
                self._runs[workload] = error
        if isinstance(run := self._runs[workload], Exception):
            raise run
        return run

    def _trainer_speed(self, base: Workload, backend: str | None) -> tuple[int, float]:
        """With the largest of the micro-batches that fits."""
        for rows in (rows for rows in _PEER_MICRO_BATCHES if rows <= base.rows):
            workload = replace(base, micro_batch_size=rows)
            try:
                ends = run_peer(
                    "hugging_face", workload, backend, timeout_seconds=self._time_left()
                )
            except PeerError as error:
                if "out of memory" not in str(error):
                    raise
            else:
                return rows, workload.tokens_per_step / median_step([ends], warm_up=1)
        raise MemoryError("Trainer does not fit even one row")

    def _judged(self, target: Target) -> Target | None:
        return target if self._on_gpu else None

    def _time_left(self) -> float:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("no time was left: name this row to run it alone")
        return min(seconds, self._run_seconds)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="only the rows of these names")
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU; no targets")
    parser.add_argument("--minutes", type=float, default=7.5, help="rows not done by then fail")
    parser.add_argument("--until", type=float, help="a Unix time, in place of --minutes")
    args = parser.parse_args()
    seconds = 60 * args.minutes if args.until is None else max(args.until - time.time(), 0)
    deadline = time.monotonic() + seconds
    rows = Table(TINY if args.tiny else FULL_SIZE, seconds).rows()
    if unknown := [name for name in args.rows if name not in rows]:
        parser.error(f"there is no row {unknown[0]}: choose from {', '.join(rows)}")
    hardware = machine("torch", "torchao", "transformers", "accelerate")
    if not args.tiny:
        # With more in sight, Trainer would spread over them all.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        import torch

        if not torch.cuda.is_available():
            parser.error("torch finds no GPU. --tiny runs the same rows on the CPU.")
        hardware = f"one {torch.cuda.get_device_name()}, {hardware}"
    usual = [name for name in rows if args.tiny or name not in ONLY_IF_NAMED]
    wanted = {name: rows[name] for name in args.rows or usual}
    return publish_within(deadline + _ENDING_SECONDS - time.monotonic(), wanted, hardware)


if __name__ == "__main__":
    sys.exit(main())
