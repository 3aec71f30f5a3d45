"""What a recomputed block of experts keeps from its forward pass."""

import pytest
import torch
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor.compile_fx import compile_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from mptj_api.sizing.memory import Deployment
from mptj_trainer.model import balance, precision
from mptj_trainer.model.shape import shape_of
from mptj_trainer.parallel import tuning
from tests.trainer import reference

aten = torch.ops.aten
TOKENS = torch.arange(48).view(2, 24)
SETTINGS = reference.EXPERTS | {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
}


def tuned(model_type, level, *, compiled=False, **settings):
    torch.manual_seed(0)
    fields = reference.SIZES | SETTINGS.get(model_type, {}) | settings
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields))
    blocks = list(model.model.layers)
    for block in blocks:
        forward = tuning.recomputing(block.forward, level, None, balance.mixtures(blocks).values())
        block.forward = tuning.compiled(forward) if compiled else forward
    return model


def loss_of(model):
    return model.model(TOKENS, use_cache=False)[0].sin().sum()


@pytest.fixture
def without_kernels(monkeypatch):
    """Inductor splits each block into its two graphs, and they run as they are."""
    real = torch.compile

    def as_it_is(graph, *_, **__):
        return make_boxed_func(graph.forward)

    def backend(graph, inputs, options):
        return compile_fx(graph, inputs, inner_compile=as_it_is, config_patches=options)

    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=backend, **options))
    yield
    torch._dynamo.reset()


class OtherRouting(TorchDispatchMode):
    """Records each operation, and makes any `topk` that really runs choose the other end."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.ran = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ran.append(func.name())
        if func is aten.topk.default:
            return func(*args[:3] if len(args) > 2 else (*args, -1), False)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("level", ["selective", "full"])
@pytest.mark.parametrize(
    ("model_type", "compiled"), [*((name, False) for name in SETTINGS), ("mixtral", True)]
)
def test_a_recomputation_that_would_route_otherwise_changes_no_gradient(
    without_kernels, model_type, compiled, level
):
    plain, recomputed = tuned(model_type, "none"), tuned(model_type, level, compiled=compiled)
    loss_of(plain).backward()
    if compiled:  # The compiler does not run under a mode, so both graphs are made first.
        loss_of(recomputed).backward()
        recomputed.zero_grad()
    loss = loss_of(recomputed)
    with OtherRouting() as backward:
        loss.backward()
    for one, other in zip(recomputed.model.parameters(), plain.model.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad, rtol=1e-3, atol=1e-3)
    if not compiled:
        mixtures = len(balance.mixtures(list(plain.model.layers)))
        repeated = backward.ran.count("aten::_grouped_mm") / mixtures - 4
        assert repeated == (0 if level == "selective" else 2)
    else:
        assert ("transformers::grouped_mm_fallback" in backward.ran) == (level == "full")


def test_selective_recomputation_keeps_the_maxima_that_scale_to_fp8():
    def maxima_in_backward(level):
        model = tuned("llama", level)
        precision.convert_to_fp8(list(model.model.layers), None, emulate=True)
        loss = loss_of(model)
        with OtherRouting() as backward:
            loss.backward()
        return backward.ran.count("aten::max")

    assert maxima_in_backward("selective") == maxima_in_backward("none")
    assert maxima_in_backward("full") > maxima_in_backward("none")


class Made(TorchDispatchMode):
    """Remembers the memory that operations make, without keeping it alive."""

    def __init__(self):
        super().__init__()
        self._storages = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def storages(tree):
            tensors = filter(torch.is_tensor, tree_leaves(tree))
            return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}

        result = func(*args, **(kwargs or {}))
        self._storages |= storages(result) - storages(args)
        return result

    def bytes_alive(self):
        alive = (ref for ref in self._storages if not ref.expired())
        return sum(torch.UntypedStorage._new_with_weak_ptr(ref.cdata).nbytes() for ref in alive)


@pytest.mark.parametrize("level", ["none", "selective", "full"])
@pytest.mark.parametrize("model_type", reference.EXPERTS)
def test_the_plan_counts_what_each_chosen_expert_keeps(new_spec, model_type, level):
    spec = new_spec(data={"sequenceLength": TOKENS.size(1)})

    def planned_and_kept(chosen):
        model = tuned(model_type, level, num_experts_per_tok=chosen, num_hidden_layers=4)
        with Made() as made:
            hidden = model.model(TOKENS, use_cache=False)[0]
        plan = Deployment(spec, shape_of(model), "fp32", 1, memory=2**34, device="cpu")
        return torch.tensor([plan.footprint(len(hidden), level).activations, made.bytes_alive()])

    planned, kept = (planned_and_kept(4) - planned_and_kept(1)).tolist()
    assert planned == pytest.approx(kept, rel=0.1)
