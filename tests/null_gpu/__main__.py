"""Python on the null GPU: `python -m tests.null_gpu [PYTHON'S ARGUMENTS]`.

With no arguments it only installs and builds what that needs.
"""

import os
import sys

from tests.cluster.machine.commands import ClusterError
from tests.null_gpu.environment import variables

try:
    environment = os.environ | variables()
except ClusterError as error:
    sys.exit(str(error))
if sys.argv[1:]:
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
