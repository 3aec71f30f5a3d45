"""Imported by the fork server of a script's job. It sets no variable: the script would get it."""

import signal

# Ctrl-C in `mptj run` reaches this process too, and means "save first".
signal.signal(signal.SIGINT, signal.SIG_IGN)

import torch.distributed.run  # noqa: E402, F401

import mptj_trainer.script.rank  # noqa: E402, F401
