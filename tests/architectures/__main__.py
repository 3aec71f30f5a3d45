"""`make architectures [ARCHITECTURES="llama qwen3_5"]`: a line for each, and then the counts.

A tiny FP32 model of each causal architecture trains in full on text, and with LoRA on packed chats.
Its first loss must be transformers' own on each sample alone. The last evaluation loss must match
on the export, the merged model and the adapter as PEFT loads it. The command fails on a mismatch,
a crash, or a refusal that the architecture did not cause.
"""

import gc
import importlib
import multiprocessing
import sys
import warnings
from collections import Counter

from mptj_trainer.ranks.cgroups import usable_cpus

SECONDS = 300


def main(names):
    """Each architecture has a fork of this process, which has done the imports."""
    warnings.simplefilter("ignore")
    for module in ("mptj_trainer.training.preload", "peft", "torchao.quantization"):
        importlib.import_module(module)
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from tests.architectures.judging import FAILED, judge

    gc.freeze()
    names, counts = names or [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES], Counter()
    with multiprocessing.get_context("fork").Pool(usable_cpus(), maxtasksperchild=1) as forks:
        for name, result in [(name, forks.apply_async(judge, [name])) for name in names]:
            try:
                outcome, detail = result.get(SECONDS)
            except multiprocessing.TimeoutError:
                outcome, detail = FAILED, "It hung or died."
            counts[outcome] += 1
            print(f"{name:28} {outcome:8} {detail}".rstrip(), flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return 1 if counts[FAILED] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
