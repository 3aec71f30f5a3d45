"""Plants that make one rank compute wrongly."""

from collections import Counter

import torch

from tests.trainer.plants import ATTEMPT, around, plant, rank


def flipped(tensor):
    """With the top bit of one value's exponent flipped, which makes a small value a huge one."""
    copy = tensor.detach().clone().contiguous()
    flat = copy[0].view(-1)  # The last row may be padding.
    at = int(flat.abs().masked_fill(flat.abs() >= 1, 0).argmax())
    bits = flat.view({2: torch.int16, 4: torch.int32}[flat.element_size()])
    bits[at] ^= 1 << (8 * flat.element_size() - 2)
    return copy


@plant
def flip(steps, on_rank, where, attempts=(0,)):
    """In the `forward` or `backward` pass, or in the gradient of the `weights`, of those attempts
    at each step. With `attempts=None`, of all."""
    counts, due = Counter(), [False]

    def begin(original, queue, step, *args):
        due[0] = step in steps and rank() == on_rank
        due[0] &= attempts is None or counts[step] in attempts
        counts[step] += 1
        return original(queue, step, *args)

    def model(original, *args, **kwargs):
        output = original(*args, **kwargs)
        hidden = output.last_hidden_state
        if due[0] and hidden.requires_grad and where == "forward":
            output.last_hidden_state = hidden + (flipped(hidden) - hidden.detach())
        elif due[0] and hidden.requires_grad and where == "backward":
            hidden.register_hook(flipped)
        return output

    def take_gradients(original, sharded):
        gradients = original(sharded)
        if due[0] and where == "weights":
            last = [*gradients.values()][-1]
            last.copy_(flipped(last))
        return gradients

    around(ATTEMPT, begin)
    around("transformers.models.llama.modeling_llama:LlamaModel.forward", model)
    around("mptj_trainer.parallel.sharding:ShardedModel.take_gradients", take_gradients)
