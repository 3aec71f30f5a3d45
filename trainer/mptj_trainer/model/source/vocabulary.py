"""A model's tables that have a row for each token, and growing them together."""

import copy

from transformers import PretrainedConfig, PreTrainedModel

from mptj_trainer.model.source.empty import build_empty
from mptj_trainer.model.source.parts import by_token


def follow_vocabulary(config: PretrainedConfig, before: int) -> None:
    """Give the language model's `vocab_size` to each other vocabulary size that was `before`."""
    text = config.get_text_config()
    for part in (config, text):
        for name, size in list(vars(part).items()):
            if "vocab_size" in name and size == before:
                setattr(part, name, text.vocab_size)


def further_tables(model: PreTrainedModel) -> set[str]:
    """Return the parameters that have a row for each token, besides the embedding and the head."""
    return (token_tables(model) & dict(model.named_parameters()).keys()) - by_token(model)


def token_tables(model: PreTrainedModel) -> set[str]:
    """Return the names of the parameters and buffers whose shapes follow the vocabulary."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    text.vocab_size += 1
    follow_vocabulary(config, text.vocab_size - 1)
    larger = build_empty(lambda: type(model)._from_config(config)).state_dict()
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name for name, each in tensors if larger.get(name, each).shape != each.shape}
