"""How far two healthy GPUs may differ in a row's loss and gradient, measured on a CPU.

    python -m benchmarks.rounding [MODE ...]

The two "GPUs" differ only in the order in which RMSNorm adds up its squares, as two tuned kernels
do. The tolerances of a replay rest on these figures: see `step/suspects/rounding.py`.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from benchmarks.report import machine
from mptj_api.spec import Mode, compute_dtype
from mptj_trainer.model.precision import DTYPES, convert_to_fp8

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES: tuple[Mode, ...] = ("fp16", "bf16", "fp8")
LOSS_SCALE = 16


def rms_norm(norm: LlamaRMSNorm, hidden: Tensor, *, parts: int) -> Tensor:
    """RMSNorm that adds up a token's squares in so many parts, and then those."""
    values = hidden.float()
    squares = values.square().unflatten(-1, (parts, -1)).sum(-2).sum(-1, keepdim=True)
    scale = torch.rsqrt(squares / values.size(-1) + norm.variance_epsilon)
    return norm.weight * (values * scale).to(hidden.dtype)


def _linear_in_fp32(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """A product with FP32 sums, as on a GPU. Most CPUs are very slow at FP16's own."""
    return F.linear(inputs.float(), layer.weight.float()).to(inputs.dtype)


def _load(mode: Mode) -> Any:
    dtype = DTYPES[compute_dtype(mode)]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation="eager")
    if mode == "fp8":
        convert_to_fp8(list(model.model.layers), None, emulate=True)
    for layer in model.modules():
        if mode == "fp16" and isinstance(layer, nn.Linear):
            layer.forward = partial(_linear_in_fp32, layer)  # type: ignore[method-assign]
    return model.requires_grad_(False)


def _figures(model: Any, rows: Tensor, counts: list[int], parts: int) -> Iterator[Tensor]:
    """For each count of last tokens as targets: each row's summed loss, and gradient norm."""
    hidden, most = model.get_input_embeddings()(rows[:, :-1]).requires_grad_(), max(counts)
    with mock.patch.object(LlamaRMSNorm, "forward", lambda *a: rms_norm(*a, parts=parts)):
        logits = model(inputs_embeds=hidden, use_cache=False, logits_to_keep=most).logits
    targets = rows[:, -most:]
    losses = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
    for count in counts:
        summed = losses.view_as(targets)[:, -count:].sum(1)
        (gradient,) = torch.autograd.grad(LOSS_SCALE * summed.sum(), hidden, retain_graph=True)
        yield torch.stack([summed.detach(), gradient.float().flatten(1).norm(dim=1)])


def _batches() -> list[tuple[str, Tensor, list[int]]]:
    """Each with its name, and the counts of targets to try."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = (" ".join(text[:3000].split()) for text in topics.values())
    tokens = [each for text in texts if len(each := tokenizer(text).input_ids) > 256]
    drawn = torch.randint(len(tokenizer), (16, 33), generator=torch.Generator().manual_seed(0))
    return [
        ("text", torch.tensor([row[:33] for row in tokens[:48]]), [1, 8]),
        ("text", torch.tensor([row[:257] for row in tokens[:6]]), [256]),
        ("random tokens", drawn, [8]),
    ]


def _lines(mode: Mode) -> Iterator[tuple[object, ...]]:
    model = _load(mode)
    for name, rows, counts in _batches():
        both = [[*_figures(model, rows, counts, parts)] for parts in (1, 9)]
        for count, one, other in zip(counts, *both, strict=True):
            differ = one[0] != other[0]
            loss = (one[0] - other[0])[differ].abs() / count**0.5
            norm = (one[1] / other[1])[differ].log().abs()
            yield (
                *(mode, name, count, f"{int(differ.sum())} of {len(rows)}"),
                f"{loss.square().mean().sqrt():.3f}, {loss.max():.3f}",
                f"{norm.square().mean().sqrt().expm1():.1%}, {norm.max().expm1():.1%}",
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("modes", nargs="*", metavar="MODE", help=f"of {', '.join(MODES)}")
    modes = parser.parse_args().modes or MODES
    if unknown := {*modes} - {*MODES}:
        parser.error(f"no mode {', '.join(unknown)}: choose from {', '.join(MODES)}")
    print("| Mode | Rows of | Targets | Rows that differ | Loss: RMS, worst | Norm: RMS, worst |")
    print("|---|---|---|---|---|---|")
    for mode in modes:
        for line in _lines(mode):
            print(f"| {' | '.join(map(str, line))} |", flush=True)
    print(f"\nLosses are in nats, over the root of the targets. Measured on {machine('torch')}.")


if __name__ == "__main__":
    main()
