"""The contract between the operator, the trainer and their users. No torch, no Kubernetes."""

import mptj_api.old_names  # noqa: F401
