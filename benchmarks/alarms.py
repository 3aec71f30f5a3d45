"""How often healthy runs have a suspect step, on CPUs.

    python -m benchmarks.alarms [--steps 5000]

benchmarks/README.md gives the method.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.report import Result, Target, machine, measure_all, publish
from mptj_api.spec import JobSpec, Mode
from tests.trainer import harness, plants

KINDS = ("pretraining", "chats")
MODES: tuple[Mode, ...] = ("bf16", "fp16")


def _write_chats(path: Path) -> None:
    """Each paragraph of Python's manual answers the start of the one before it."""
    texts = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")]
    chats = (
        [{"role": "user", "content": asked[:24]}, {"role": "assistant", "content": said}]
        for asked, said in pairwise(filter(None, texts))
    )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


@plants.plant
def count_attempts(folder: Path) -> None:
    plants.around(
        "mptj_trainer.step.stepper:Stepper.compute",
        lambda original, *args, **kwargs: plants.record(folder, 1) or original(*args, **kwargs),
    )


def false_alarms(kind: str, mode: Mode, steps: int) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(prefix="mptj-benchmark-") as scratch:
        folder, data = Path(scratch), {"sequenceLength": 64, "maxDroppedRatio": 1}
        _write_chats(chats := folder / "chats.jsonl")
        fields = harness.spec_fields(
            *(folder / "output", folder / "cache"),
            model={"config": {"attention_dropout": 0.1}},
            data=data | ({"train": [{"uri": str(chats)}]} if kind == "chats" else {}),
            training={"steps": steps, "globalBatchSize": 8, "logEverySteps": None},
            precision={"mode": mode},
        )
        run = harness.train(JobSpec.model_validate(fields), count_attempts(folder), ranks=2)
        attempts = len(plants.recorded(folder, of_rank=0))
    suspects, name = run.heard("suspect"), f"{kind} in {mode}"
    wrong = sum(suspect.verdict == "hardware" for suspect in suspects)
    yield Result(f"Blamed on hardware, {name}", wrong, "all", steps, "steps", Target(at_most=0))
    yield Result(f"Replayed, {name}", len(suspects), "all", steps, "steps", Target(at_most=0.01))
    yield Result(f"Computed, {name}", attempts, "all", steps, "steps")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=5000, help="of each of the four runs")
    if (steps := parser.parse_args().steps) < 1:
        parser.error("--steps must be at least 1")
    rows = {
        f"{kind} in {mode}": partial(false_alarms, kind, mode, steps)
        for kind, mode in product(KINDS, MODES)
    }
    return publish(measure_all(rows), machine("torch", "transformers"))


if __name__ == "__main__":
    sys.exit(main())
