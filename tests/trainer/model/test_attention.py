"""Which models get FlexAttention, and that it gives them what a dense mask would."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, masking_utils
from transformers.integrations import flex_attention as their_flex

from mptj_trainer.model.attention import choose_attention
from mptj_trainer.model.shape import shape_of
from tests.trainer import reference

LENGTHS = (10, 14)
TOKENS = torch.arange(1, 49).view(2, 24)
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS]).repeat(2, 1)
WINDOW = {"head_dim": 16, "sliding_window": 5}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
TAKE_IT = {
    "llama": {},
    "phi3": {"sliding_window": 5},
    "gptj": {"rotary_dim": 8},
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1},
    "gemma3_text": WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": WINDOW | EXPERTS,  # Has sinks.
    "llama4_text": EXPERTS | {"head_dim": 16, "attention_chunk_size": 6},
    "deepseek_v3": reference.EXPERTS["deepseek_v3"]
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
}


@pytest.fixture
def flex_on_the_cpu(monkeypatch):
    """FlexAttention runs uncompiled, and transformers, which has no sinks on a CPU, sees a GPU."""

    def forward(module, query, *args, **kwargs):
        seen = {"shape": query.shape, "dtype": query.dtype, "device": torch.device("cuda")}
        query = SimpleNamespace(real=query, **seen)
        return their_flex.flex_attention_forward(module, query, *args, **kwargs)

    def attend(query, key, value, training, **options):
        calls.append(options["block_mask"])
        return torch_flex.flex_attention(query.real, key, value, **options)

    def mask(_compile, **options):
        return torch_flex.create_block_mask(**options)

    calls = []
    monkeypatch.setitem(AttentionInterface._global_mapping, "flex_attention", forward)
    monkeypatch.setattr(their_flex, "compile_friendly_flex_attention", attend)
    monkeypatch.setattr(torch_flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    monkeypatch.setattr(masking_utils, "create_block_mask", mask)
    # `choose_attention` replaces this for good.
    finder = masking_utils.find_packed_sequence_indices
    monkeypatch.setattr(masking_utils, "find_packed_sequence_indices", finder)
    return calls


def model_of(model_type, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **reference.SIZES | settings)
    if model_type == "gemma2":
        config._attn_implementation = "eager"
    return AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def logits_of(model, tokens=TOKENS, positions=POSITIONS):
    return model(input_ids=tokens, position_ids=positions, use_cache=False).logits


def gets_flex(model):
    return shape_of(model).attention(TOKENS.size(1), packed=True, flex=True) == "flex"


@pytest.mark.filterwarnings("ignore:.*flex_attention called without")
@pytest.mark.parametrize("model_type", TAKE_IT)
def test_packed_chats_get_the_logits_of_a_dense_mask_and_of_rows_of_their_own(
    flex_on_the_cpu, model_type
):
    model = model_of(model_type, **TAKE_IT[model_type])
    dense = logits_of(model)
    alone = torch.cat([logits_of(model, chat, None) for chat in TOKENS.split(LENGTHS, 1)], 1)
    assert gets_flex(model)
    choose_attention(model, "flex", packed=True)
    flex = logits_of(model)
    assert [type(mask) for mask in flex_on_the_cpu] == [torch_flex.BlockMask] * 2
    torch.testing.assert_close(flex, dense, atol=1e-4, rtol=0)
    torch.testing.assert_close(flex, alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "longrope", "original_max_position_embeddings": 16}
        | {"factor": 2.0, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8},
    ],
    ids=["dynamic", "longrope"],
)
def test_the_trial_passes_with_rotary_scaling_and_leaves_no_trace(scaling):
    tried, untried = (model_of("llama", rope_parameters=dict(scaling)) for _ in range(2))
    assert gets_flex(tried)
    assert torch.equal(logits_of(tried), logits_of(untried))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("doge", {}),
        ("biogpt", {"attention_probs_dropout_prob": 0.1}),
        ("llama", {"head_dim": 512}),
        ("gemma4_text", {"head_dim": 16, "vocab_size_per_layer_input": 272}),
        ("deepseek_v3", TAKE_IT["deepseek_v3"] | {"qk_nope_head_dim": 256}),
    ],
    ids=["changes-the-mask", "dropout", "wide-heads", "wide-later-heads", "wide-latent-heads"],
)
def test_a_model_that_only_claims_support_keeps_its_attention(model_type, settings):
    model = model_of(model_type, **settings)
    before = logits_of(model)
    assert model._supports_flex_attn
    assert not gets_flex(model)
    assert torch.equal(logits_of(model), before)
