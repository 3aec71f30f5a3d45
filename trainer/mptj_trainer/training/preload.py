"""Imported by the fork server, so that every round's ranks begin with torch already loaded."""

import importlib
import logging
import os
import signal
import sys

# Ctrl-C in `mptj run` reaches this process too, and means "checkpoint first".
signal.signal(signal.SIGINT, signal.SIG_IGN)

# A thread pool does not survive a fork, so none may start here. Ranks set their own number.
os.environ.setdefault("MPTJ_THREADS", os.environ.get("OMP_NUM_THREADS", ""))
os.environ["OMP_NUM_THREADS"] = "1"
# Nor does CUDA. This makes asking whether there is a GPU harmless.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

# transformers imports torchao if it finds it, and torchao starts CUDA.
sys.modules["torchao"] = None  # type: ignore[assignment]
try:
    for module in (
        "mptj_trainer.training.round",
        "torch.distributed.run",
        "torch._dynamo",
        "transformers.models.llama.modeling_llama",
    ):
        importlib.import_module(module)
finally:
    del sys.modules["torchao"]

# Importing torchao, for FP8, warns of optional kernels that the trainer does not use.
for logger in ("torchao", "torch.utils._pytree"):
    logging.getLogger(logger).setLevel(logging.ERROR)
