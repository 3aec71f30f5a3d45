"""Stacked experts in FP8, against transformers' own code and against plain products."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig
from transformers.integrations.moe import use_experts_implementation

from mptj_api.errors import BadInputError
from mptj_trainer.model.fp8 import grouped
from mptj_trainer.model.fp8.experts import convert_experts
from mptj_trainer.model.fp8.layers import Stack, excluded_layers, stack_names, wanted_stacks
from tests.trainer.reference import EXPERTS, SIZES

ENDS = torch.tensor([0, 7, 7, 8, 45], dtype=torch.int32)


def error(got, wanted):
    return float((got.float() - wanted.float()).norm() / wanted.float().norm())


def plain_product(tokens, stack, ends):
    parts = tokens.tensor_split(ends[:-1].tolist())
    return torch.cat([part @ matrix.T for part, matrix in zip(parts, stack, strict=True)])


def operands():
    torch.manual_seed(0)
    return [torch.randn(size).bfloat16() for size in ((45, 64), (5, 32, 64), (45, 32))]


def test_the_result_and_the_tokens_gradient_are_rounded_to_fp8_and_the_stacks_gradient_is_not():
    tokens, stack, gradient = operands()
    output, pull_back = torch.func.vjp(lambda *x: grouped.grouped_product(*x, ENDS), tokens, stack)
    wanted, plain = torch.func.vjp(lambda *x: plain_product(*x, ENDS), tokens, stack)
    found, exact = pull_back(gradient), plain(gradient)
    assert 0.02 < error(output, wanted) < 0.05
    assert 0.02 < error(found[0], exact[0]) < 0.05
    assert error(found[1], exact[1]) < 0.005
    assert not found[1][[0, 2]].any(), "these experts have no token"


@pytest.mark.parametrize("factor", [0, 2.0**-60, 2.0**60, torch.inf, torch.nan])
def test_a_tokens_size_changes_no_other_tokens_result_and_overflow_shows(factor):
    tokens, stack, _ = operands()
    before = grouped.grouped_product(tokens, stack, ENDS)
    tokens[3] *= factor
    after = grouped.grouped_product(tokens, stack, ENDS)
    before[3] = before[3] * factor if factor < torch.inf else torch.nan
    torch.testing.assert_close(after, before, atol=0, rtol=0, equal_nan=True)


def experts_module(**options):
    @use_experts_implementation(**options)
    class Experts(nn.Module):
        def __init__(self, _config):
            super().__init__()
            self.num_experts, self.act_fn = 5, nn.SiLU()

        def _apply_post_expert_norm(self, rows, experts):
            return rows * (experts[:, None] + 1)

    module = Experts(PretrainedConfig())
    module.config._experts_implementation = "batched_mm"
    sizes = (32 * (1 + module.has_gate), 48), (48, 32)
    for name, size in zip(stack_names(module), sizes, strict=True):
        stack = torch.randn(5, *size[:: -1 if module.is_transposed else 1]) / 6
        module.register_parameter(name, nn.Parameter(stack))
        if module.has_bias:
            module.register_parameter(f"{name}_bias", nn.Parameter(torch.randn(5, size[0])))
    return module.bfloat16()


@pytest.mark.parametrize("converted", [slice(None), slice(1), slice(1, 2)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_transposed": True, "has_bias": True},
        {"has_gate": False, "has_post_expert_norm": True},
    ],
)
def test_each_kind_of_experts_gives_transformers_results_but_for_rounding(options, converted):
    torch.manual_seed(0)
    ours = copy.copy(theirs := experts_module(**options))
    convert_experts([Stack(ours, name) for name in stack_names(ours)[converted]])
    hidden, weights = torch.randn(37, 48).bfloat16(), torch.rand(37, 2)
    chosen = torch.rand(37, 3).topk(2).indices + 1  # The first and the last expert get no token.
    leaves = [hidden.requires_grad_(), weights.requires_grad_(), *theirs.parameters()]
    outputs = [module(hidden, chosen, weights) for module in (ours, theirs)]
    assert 0.01 < error(*(each.detach() for each in outputs)) < 0.08
    gradients = (torch.autograd.grad(each, leaves, hidden.detach()) for each in outputs)
    assert max(map(error, *gradients)) < 0.1


@pytest.fixture(scope="module")
def model():
    with torch.device("meta"):
        config = AutoConfig.for_model("qwen3_moe", **SIZES | EXPERTS["qwen3_moe"])
        return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("pattern", "layers", "stacks_left"),
    [
        ("experts", 0, 0),
        ("*.down_proj", 0, 2),
        ("layers.0.*", 4, 2),
        ("layers.1.mlp.experts.gate_up_proj", 0, 3),
        ("self_attn.*", 8, 4),
    ],
)
def test_a_pattern_names_experts_or_one_of_their_stacks(model, pattern, layers, stacks_left):
    assert len(excluded_layers(model, [pattern])) == layers
    assert len(wanted_stacks(model, [pattern])) == stacks_left


def test_the_experts_or_some_linear_layer_must_stay_in_fp8(model):
    with pytest.raises(BadInputError, match="leaves no layer"):
        excluded_layers(model, ["self_attn.*", "experts"])
