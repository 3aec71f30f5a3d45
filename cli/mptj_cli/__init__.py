"""The `mptj` command."""
