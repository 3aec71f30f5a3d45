"""What the self-check costs, and how near a healthy SmolLM2 comes to its tolerance.

    python -m benchmarks.self_check [MODE ...]

benchmarks/README.md gives the method.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.report import machine
from mptj_api.errors import BadInputError
from mptj_api.spec import JobSpec
from tests.trainer import harness
from tests.trainer.plants import SELF_CHECK, around, plant, record, recorded

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_COMPARISON = "mptj_trainer.self_check.comparison:Comparison"
_ENOUGH = "measured"


@plant
def gauges(folder: Path, steps: int) -> None:
    """Record the CPU seconds of both checks and of the steps, and each compared loss's error."""
    taken, plain = [], []

    def timed(name: str) -> Any:
        def wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
            began = time.process_time()
            result = original(*args, **kwargs)
            record(folder, [name, time.process_time() - began])
            taken.append(name)
            if "real" in taken and taken.count("step") == steps:
                raise BadInputError(_ENOUGH)
            return result

        return wrapper

    def alone(original: Any, *args: Any, **kwargs: Any) -> Any:
        plain.append(losses := original(*args, **kwargs))
        return losses

    def differ(original: Any, comparison: Any, batch: Any, samples: Any, ours: Any) -> Any:
        plain.clear()
        found = original(comparison, batch, samples, ours)
        if "tiny" in taken and len(plain) == len(samples):
            for (row, start, cut, _), theirs in zip(samples, plain, strict=True):
                for error in (ours[row, start:cut] - theirs).abs().tolist():
                    record(folder, ["error", error])
        return found

    around("mptj_trainer.training.round:check_architecture", timed("tiny"))
    around(SELF_CHECK, timed("real"))
    around("mptj_trainer.step.stepper:Stepper.train", timed("step"))
    around(f"{_COMPARISON}._alone", alone)
    around(f"{_COMPARISON}._losses_differ", differ)


def measure(mode: str) -> str:
    """Return a table's row. Steps are timed only in FP32, as a CPU emulates the other modes."""
    with tempfile.TemporaryDirectory(prefix="mptj-benchmark-") as scratch:
        folder, steps = Path(scratch), 2 if mode == "fp32" else 0
        turns = (
            [
                {"role": "user", "content": f"What is {n} squared?"},
                {"role": "assistant", "content": f"The square of {n} is {n * n}."},
            ]
            for n in range(10, 40)
        )
        (chats := folder / "chats.json").write_text(json.dumps([{"messages": t} for t in turns]))
        fields = harness.spec_fields(
            folder / "output",
            folder / "cache",
            model=harness.from_folder(MODEL),
            data={"train": [{"uri": str(chats)}], "sequenceLength": 64, "chatTemplate": TEMPLATE},
            training={"globalBatchSize": 2, "learningRate": 1e-5},
            precision={"mode": mode},
            recovery={"snapshots": False},
        )
        ending = harness.attempt(JobSpec.model_validate(fields), gauges(folder, steps)).ending
        found = recorded(folder)
    if ending.message != _ENOUGH:
        return f"| {mode} | {ending.message} |"
    errors, seconds = [value for name, value in found if name == "error"], dict(found)
    cost = ""
    if steps:
        tiny, real, step = (seconds[name] for name in ("tiny", "real", "step"))
        cost = f"({tiny:.2f} s + {real:.2f} s) / {step:.2f} s = {(tiny + real) / step:.2f}"
    largest = f"{max(errors):.2g} of {len(errors)}" if errors else "Beyond it, but within the noise"
    return f"| {mode} | No | {largest} | {cost} |"


if __name__ == "__main__":
    print(
        "| Mode | Alarm | Largest error in a position's loss | Cost, in steps |\n|---|---|---|---|"
    )
    for each in sys.argv[1:] or ("fp32", "bf16", "fp16", "fp8"):
        print(measure(each), flush=True)
    print(machine())
