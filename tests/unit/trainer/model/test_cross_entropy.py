import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from mptj_trainer.objectives.cross_entropy import cross_entropy


def batch(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    logits = (8 * torch.randn(3, 20, 500, generator=generator)).to(dtype).requires_grad_()
    targets = torch.randint(500, (3, 20), generator=generator)
    targets[0, :7], targets[1, 0], targets[2] = -100, 0, -100
    return logits, targets, torch.rand(60, generator=generator) * 2**10


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_losses_and_gradients_are_torchs(dtype):
    logits, targets, weights = batch(dtype)
    ours = cross_entropy(logits, targets)
    theirs = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
    assert ours.equal(theirs)
    (our_gradient,), (their_gradient,) = (
        torch.autograd.grad(losses, logits, weights) for losses in (ours, theirs)
    )
    torch.testing.assert_close(our_gradient, their_gradient, rtol=torch.finfo(dtype).eps, atol=1e-3)
    assert not our_gradient[targets == -100].any()


def test_the_backward_pass_allocates_nothing_of_the_logits_size():
    logits, targets, weights = batch()
    losses = cross_entropy(logits, targets)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        torch.autograd.grad(losses, logits, weights)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in trace.events())
    assert 0 < allocated < logits.nbytes / 10
