import os

from tests.null_gpu.environment import ACTIVE

# That tier needs a library preloaded and another torch, so it has a pytest run of its own.
collect_ignore = [] if ACTIVE in os.environ else ["null_gpu"]
