"""`mptj run`: training on this machine."""
