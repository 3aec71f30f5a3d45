"""A job's exported model, loaded as a user would load it."""

import threading

import torch

_LOADING = threading.Lock()
"""transformers changes torch's global settings while it loads, and tests run in threads."""


def loss_on(text, folder):
    with _LOADING, torch.no_grad():
        from transformers import AutoModelForCausalLM, AutoTokenizer  # Takes seconds.

        model = AutoModelForCausalLM.from_pretrained(folder)
        tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
        return model(tokens, labels=tokens).loss
