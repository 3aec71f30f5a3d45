"""The Kubernetes operator: turns jobs into pods and rounds."""

import mptj_api.old_names  # noqa: F401
