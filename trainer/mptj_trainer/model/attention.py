"""Choosing among transformers' attention functions and torch's kernels. None is written here."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

CAUSAL_SDPA = "mptj_causal"
"""SDPA under a name that has no mask function. For plain SDPA, transformers looks for packed rows
in every pass, which makes the host wait for the GPU."""
AttentionInterface.register(CAUSAL_SDPA, sdpa_attention_forward)

_PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen3")
_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_FLEX_HEAD_SIZES = (64, 128, 256)


def choose_attention(model: PreTrainedModel, length: int, *, packed: bool, flex: bool) -> None:
    """Replace SDPA in models that are known to be plain. Others keep transformers' choice.

    `flex` says that FlexAttention can be used: it has no backward pass on a CPU, and needs
    compiling. It skips the blocks between packed chats, where SDPA would take a dense mask.
    """
    config = model.config
    if config.model_type not in _PLAIN_DECODERS or config._attn_implementation != "sdpa":
        return
    window = getattr(config, "sliding_window", None)
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    if not packed and (window is None or window >= length):
        config._attn_implementation = CAUSAL_SDPA
    elif flex and head_size in _FLEX_HEAD_SIZES and not config.attention_dropout:
        config._attn_implementation = "flex_attention"


def _cudnn_is_fastest(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and torch.cuda.get_device_capability(device) >= (9, 0)


def prefer_cudnn(device: torch.device, *, allowed: bool) -> bool:
    """Say whether cuDNN's kernel comes first. If it does not, torch never takes it."""
    preferred = allowed and _cudnn_is_fastest(device)
    torch.backends.cuda.enable_cudnn_sdp(preferred)
    return preferred


def fastest_kernels(device: torch.device) -> AbstractContextManager[None]:
    """From Hopper on, prefer cuDNN's kernel. torch takes the first that suits the inputs."""
    if _cudnn_is_fastest(device) and torch.backends.cuda.cudnn_sdp_enabled():
        kernels: AbstractContextManager[None] = sdpa_kernel(_FASTEST_FIRST, set_priority=True)
        return kernels
    return nullcontext()
