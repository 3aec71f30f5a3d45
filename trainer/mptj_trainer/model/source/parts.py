"""Finding the parts of any transformers decoder."""

from torch import nn
from transformers import PreTrainedModel


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the decoder's layers: the members of the list of modules with the most parameters."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=[]))


def owners_of(model: nn.Module, names: list[str]) -> list[nn.Module]:
    """Return the modules that hold the named parameters, each once."""
    return list(dict.fromkeys(model.get_submodule(name.rpartition(".")[0]) for name in names))


def by_token(model: PreTrainedModel) -> set[str]:
    """Return the names of the parameters that have a row for each token."""
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    own = {id(parameter) for layer in layers for parameter in layer.parameters()}
    return {name for name, parameter in model.named_parameters() if id(parameter) in own}
