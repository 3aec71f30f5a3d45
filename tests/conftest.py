import gc
import os

from tests.null_gpu.environment import ACTIVE

# A client that lacks credentials would ask a cloud's metadata address for some.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")

# That tier needs a library preloaded and another torch, so it has a pytest run of its own.
collect_ignore = [] if ACTIVE in os.environ else ["null_gpu"]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all of torch and transformers.
