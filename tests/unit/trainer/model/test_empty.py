"""Building without weights: large parameters take no memory, and other tensors have values."""

from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from mptj_trainer.model.source import empty
from mptj_trainer.model.source.vocabulary import token_tables

HUGE = (2**28, 2**28)
"""More bytes than a process has addresses for, whatever the host's memory and overcommit rule."""


def module_with(**attributes):
    module = nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def mixtral(intermediate_size):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": 8, "intermediate_size": intermediate_size}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("mixtral", **sizes))


@pytest.fixture
def low_limit(monkeypatch):
    """Make a tensor of 8 by 8 large."""
    monkeypatch.setattr(empty, "_LARGE_BYTES", 100)


@pytest.mark.parametrize(
    "factory",
    [torch.empty, torch.zeros, torch.ones, torch.rand, partial(torch.full, fill_value=0.5)],
)
def test_a_large_parameter_takes_no_memory(factory):
    def make():
        weight = nn.Parameter(0.02 * factory(HUGE, device="cpu"))
        return module_with(weight=weight, tied=weight, bias=nn.Parameter(factory((2,))))

    module = empty.build_empty(make)
    assert module.weight.shape == HUGE
    assert module.tied is module.weight
    assert all(each.is_meta for each in module.parameters())


def test_a_model_whose_experts_fit_no_host_is_built_with_its_rotary_frequencies():
    model = empty.build_empty(lambda: mixtral(2**48))
    assert model.num_parameters() > 2**56
    torch.testing.assert_close(list(model.buffers()), list(mixtral(8).buffers()), rtol=0, atol=0)


def test_the_twins_of_such_a_model_take_no_memory():
    with torch.device("meta"):
        model = mixtral(2**48)
    assert token_tables(model) == {"model.embed_tokens.weight", "lm_head.weight"}
    assert "lm_head.weight" not in empty.kept_in_fp32(model, torch.bfloat16)


def written_by_a_large_mask():
    small = torch.zeros(8)
    small[torch.ones(8, 8)[0] > 0] = 1
    return small


@pytest.mark.usefixtures("low_limit")
@pytest.mark.parametrize(
    "compute",
    [
        lambda: torch.ones(8, 8).tril(),
        lambda: torch.eye(8).sort().values[0],
        lambda: torch.tensor(torch.ones(8, 8).sum().item()),
        lambda: torch.zeros(8).add_(torch.ones(8, 8)[0]),
        lambda: torch.ones(1, 8) @ torch.ones(8, 8),
        lambda: torch.arange(4.0, device=torch.ones(8, 8).device),
        written_by_a_large_mask,
    ],
)
def test_what_is_computed_from_a_large_tensor_has_its_values(compute):
    buffered = empty.build_empty(lambda: module_with(table=nn.Buffer(compute())))
    nested = empty.build_empty(lambda: module_with(helper=SimpleNamespace(table=compute())))
    assert torch.equal(buffered.table, compute())
    assert torch.equal(nested.helper.table, compute())


@pytest.mark.usefixtures("low_limit")
@pytest.mark.parametrize("hold", [nn.Buffer, list])
def test_a_tensor_that_a_parameter_was_made_from_has_its_values(hold):
    def make():
        start = torch.ones(8, 8)
        return module_with(weight=nn.Parameter(start), start=hold(start))

    assert empty.build_empty(make).start[0].sum() == 8


@pytest.mark.usefixtures("low_limit")
def test_a_large_tensor_that_is_cached_without_values_is_refused():
    mask = cache(lambda: torch.ones(8, 8))
    with pytest.raises(ValueError, match="caches a tensor"):
        empty.build_empty(lambda: module_with(mask=mask()))


def test_a_sparse_buffer_is_built():
    def make():
        return module_with(layer=nn.Linear(*HUGE), table=torch.zeros(2, layout=torch.sparse_coo))

    assert empty.build_empty(make).table.is_sparse


@pytest.mark.usefixtures("low_limit")
def test_a_models_own_error_is_not_hidden_by_a_lack_of_values():
    def make():
        raise KeyError(f"no activation {torch.ones(8, 8).sum().item()}")

    with pytest.raises(KeyError, match="no activation 64"):
        empty.build_empty(make)


def test_a_large_models_own_error_is_not_hidden_by_a_lack_of_memory():
    def make():
        nn.Linear(*HUGE)
        raise KeyError("no such activation")

    with pytest.raises(KeyError, match="no such activation"):
        empty.build_empty(make)
