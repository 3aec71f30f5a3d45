"""Plants that watch what torch really does in a step."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mptj_trainer.parallel.sharding import local_tensor
from tests.trainer.plants import around, plant, record

TRAIN = "mptj_trainer.step.stepper:Stepper.train"


def _name(dtype):
    return str(dtype).removeprefix("torch.")


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Calls(TorchDispatchMode):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.split(".")[0]
        if name in ("mm", "_fused_adamw_", "_local_scalar_dense") or func.namespace == "c10d":
            # An FP8 operand is a wrapper, whose own dtype is the one that it stands for.
            tensors = [getattr(tensor, "_data", tensor) for tensor in _tensors(args)]
            dtypes = sorted({_name(tensor.dtype) for tensor in tensors})
            record(self.folder, [name, dtypes, max(tensor.nbytes for tensor in tensors)])
        return func(*args, **(kwargs or {}))


@plant
def record_calls(folder):
    """Matrix products, collectives and optimizer kernels: [name, dtypes, bytes]."""

    def wrapper(original, *args, **kwargs):
        with _Calls(folder):
            return original(*args, **kwargs)

    def gathered(original, *args, **kwargs):
        result = original(*args, **kwargs)
        dtypes = {_name(dtype) for each in result.param_all_gather_input_dtypes for dtype in each}
        record(folder, ["gather", sorted(dtypes), result.all_gather_output.nbytes])
        return result

    around(TRAIN, wrapper)
    around("torch.distributed.fsdp._fully_shard._fsdp_param_group:foreach_all_gather", gathered)


class _Alive(TorchDispatchMode):
    """Remembers every storage that an operation makes, without keeping it alive."""

    def __init__(self):
        super().__init__()
        self.made = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {
            StorageWeakRef(t.untyped_storage()) for t in _tensors(args) if type(t) is torch.Tensor
        }
        for tensor in _tensors(result):
            storage = tensor.untyped_storage()
            if type(tensor) is torch.Tensor and StorageWeakRef(storage) not in given:
                self.made.add(StorageWeakRef(storage))
        return result

    def bytes(self, weights):
        """Gathered weights are no activations, whether FSDP has emptied their storage or not."""
        gathered = {
            StorageWeakRef(w.untyped_storage()) for w in weights if type(w.data) is torch.Tensor
        }
        alive = (ref for ref in self.made - gathered if not ref.expired())
        return sum(torch.UntypedStorage._new_with_weak_ptr(ref.cdata).nbytes() for ref in alive)


@plant
def record_memory(folder):
    """The bytes of the real state, and those that the decoder keeps for its backward pass."""
    sizes = {"activations": 0}

    def decoder(original, module, *args, **kwargs):
        with _Alive() as alive:
            result = original(module, *args, **kwargs)
        sizes["activations"] = alive.bytes(module.parameters())
        return result

    def update(original, optimizer, gradients, **options):
        parameters = optimizer._sharded.parameters.values()
        record(
            folder,
            sizes
            | {
                "weights": sum(local_tensor(parameter).nbytes for parameter in parameters),
                "gradients": sum(gradient.nbytes for gradient in gradients.values()),
                "optimizer": sum(part.local.nbytes for part in optimizer.state().values()),
            },
        )
        return original(optimizer, gradients, **options)

    around("transformers.models.llama.modeling_llama:LlamaModel.forward", decoder)
    around("mptj_trainer.optimizers.adamw:AdamW.update", update)


@plant
def record_buffers(folder):
    def wrapper(original, stepper, *args, **kwargs):
        buffers = stepper._sharded.model.named_buffers()
        record(folder, {name: [_name(b.dtype), b.tolist()] for name, b in buffers})
        return original(stepper, *args, **kwargs)

    around(TRAIN, wrapper)


@plant
def record_largest_before_sharding(folder):
    """The bytes of real parameters that a rank holds when it begins to shard the model."""

    def wrapper(original, converted, *args, **kwargs):
        record(folder, sum(p.nbytes for p in converted.model.parameters() if not p.is_meta))
        return original(converted, *args, **kwargs)

    around("mptj_trainer.training.assembly:shard", wrapper)


@plant
def record_graphs(folder):
    """How many graphs have been compiled by the end of each step."""

    def wrapper(original, *args, **kwargs):
        result = original(*args, **kwargs)
        record(folder, torch._dynamo.utils.counters["stats"]["unique_graphs"])
        return result

    around(TRAIN, wrapper)


@plant
def record_waits(folder):
    """The steps after which the host reads a result."""
    taken = []

    def step(original, *args, **kwargs):
        taken.append(None)
        return original(*args, **kwargs)

    def read(original, result):
        record(folder, len(taken))
        return original(result)

    around(TRAIN, step)
    around("mptj_trainer.step.stepper:StepResult.read", read)
