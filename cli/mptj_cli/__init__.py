"""The `mptj` command."""

import mptj_api.old_names  # noqa: F401
