"""Imported by the fork server of a script's job. It sets no variable: the script would get it."""

import torch.distributed.run  # noqa: F401

import mptj_trainer.script.rank  # noqa: F401
