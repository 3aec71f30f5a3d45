"""Imported by the fork server, so that every round's ranks begin with torch already loaded."""

import gc
import importlib
import logging
import os
import sys
from contextlib import suppress

from mptj_trainer.agent.processes import fork_server
from mptj_trainer.ranks import cgroups

# A thread pool does not survive a fork, so none may start here. Ranks set their own number.
os.environ.setdefault("MPTJ_THREADS", os.environ.get("OMP_NUM_THREADS", ""))
os.environ["OMP_NUM_THREADS"] = "1"
# Nor does CUDA. This makes asking whether there is a GPU harmless.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
# Inductor would start up to 32 processes for each rank, whatever the pod's limits.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(4, cgroups.usable_cpus())))
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

# transformers imports torchao if it finds it, and torchao starts CUDA.
sys.modules["torchao"] = None  # type: ignore[assignment]
gc.disable()  # These objects stay, and looking for garbage among them takes a fifth of the time.
try:
    for module in (
        "mptj_trainer.training.round",
        "mptj_trainer.training.preflight.check",
        "mptj_trainer.training.storage_waits",
        "mptj_trainer.agent.processes.torchrun",
        "torch.distributed.run",
        "torch.distributed.elastic.rendezvous.static_tcp_rendezvous",
        "encodings.idna",
        "torch._dynamo",
        "transformers.conversion_mapping",
        "transformers.models.llama.modeling_llama",
    ):
        importlib.import_module(module)
    # The first call compiles a thousand patterns, which every load and export needs.
    sys.modules["transformers.conversion_mapping"].get_checkpoint_conversion_mapping("llama")
    for module in os.environ.get(fork_server.VARIABLE, "").split():
        with suppress(Exception):  # A rank meets it again, and can report it.
            importlib.import_module(module)
finally:
    del sys.modules["torchao"]
    gc.freeze()
    gc.enable()

# Importing torchao, for FP8, warns of optional kernels that the trainer does not use.
for logger in ("torchao", "torch.utils._pytree"):
    logging.getLogger(logger).setLevel(logging.ERROR)
