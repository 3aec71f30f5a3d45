"""The compiler's options, as they reach the kernels, and its caches from round to round."""

from dataclasses import replace

import torch

from tests.null_gpu import jobs
from tests.null_gpu.full_size import run_steps
from tests.trainer import plants
from tests.trainer.probes import TRAIN


@plants.plant
def record_kernels(folder):
    """After each step: the settings of all kernels that have run, and the graphs traced anew."""
    settings = set()

    def run(original, kernel, *args, **kwargs):
        if "create_block_mask" not in in_progress:
            fuses = kernel.triton_meta.get("enable_fp_fusion", True)
            settings.add((kernel.inductor_meta["deterministic"], fuses))
        return original(kernel, *args, **kwargs)

    def mask(original, *args, **kwargs):
        in_progress.add("create_block_mask")  # Its kernels count in integers.
        result = original(*args, **kwargs)
        in_progress.clear()
        return result

    def train(original, *args, **kwargs):
        result = original(*args, **kwargs)
        misses = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_miss"]
        plants.record(folder, [sorted(settings), misses])
        return result

    in_progress = set()
    plants.around("torch._inductor.runtime.triton_heuristics:CachingAutotuner.run", run)
    plants.around("transformers.masking_utils:create_block_mask", mask)
    plants.around(TRAIN, train)


@plants.plant
def recompute_the_first_block():
    def tune(original, sharded, choice, *args, **options):
        first_only = replace(choice, checkpointing="selective", recomputed_blocks=1)
        original(sharded, first_only, *args, **options)

    plants.around("mptj_trainer.parallel.sharding:ShardedModel.tune", tune)


def test_rowwise_kernels_round_alike_on_all_ranks_and_a_second_round_traces_nothing(tmp_path):
    spec = jobs.llama(
        *(tmp_path, "135m", 2, "fp8"),
        packed=True,
        model={"config": {"num_hidden_layers": 2}},
        data={"sequenceLength": 256},
        precision={"fp8": {"recipe": "rowwise"}},
    )
    for name in ("first", "second"):
        (folder := tmp_path / name).mkdir()
        (calls := folder / "calls").mkdir()
        spec = spec.but(output=spec.output.but(uri=str(folder / "output")))
        planted = record_kernels(calls), recompute_the_first_block()
        assert run_steps(spec, folder, *planted, steps=1).steady["cache_bypasses"] == 0
        ((settings, misses),) = plants.recorded(calls)
        assert all(deterministic for deterministic, _ in settings)
        # Exact casts also keep Triton from fusing products with sums.
        assert not all(fuses for _, fuses in settings)
    assert misses == 0
