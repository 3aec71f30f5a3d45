from tests.null_gpu.device import null_gpu
from tests.trainer.harness import column, train


def test_two_ranks_train_to_the_end(new_spec):
    spec = new_spec(training={"compile": False}, precision={"mode": "bf16"})
    run = train(spec, null_gpu(), device="cuda", ranks=2)
    assert column(spec, "step") == list(range(1, 9))
    assert run.job.report.progress.gpu_memory_peak_bytes > 0
