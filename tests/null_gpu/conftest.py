import os

import pytest

from mptj_trainer.agent.processes import fork_server
from tests.null_gpu.environment import ACTIVE
from tests.trainer.conftest import log_every, minio, new_spec, s3, token_cache

__all__ = ["log_every", "minio", "new_spec", "s3", "token_cache"]

if ACTIVE not in os.environ:
    raise pytest.UsageError("Run this tier as: python -m tests.null_gpu -m pytest tests/null_gpu")

fork_server.also_import(*fork_server.modules_for('{"device": "cuda"}'))  # As in a pod with GPUs.
