"""The lines that rounds have cut from the history, kept while a later round may need them.

A round that finds a checkpoint incomplete goes on from an earlier one, and cuts the history there.
If the checkpoint is whole at the next start, the history needs those lines again.
"""

import re
from functools import partial

from mptj_trainer.output.fence import Fence
from mptj_trainer.output.sinks.history_files import CutLines
from mptj_trainer.stores.run_folder import FENCES

_NAME = re.compile(r"cut-(\d{8})\.jsonl")


def since(resumed: int, fence: Fence) -> CutLines:
    """The lines cut after the round with the fence number `resumed`. Earlier ones are deleted."""
    folder, paths = fence.guarded / FENCES, []
    for match in filter(None, map(_NAME.fullmatch, folder.names())):
        if int(match[1]) > resumed:
            paths.append(f"{FENCES}/{match[0]}")
        else:
            folder.remove(match[0])
    return CutLines(paths, partial(folder.write, f"cut-{fence.mark.number:08d}.jsonl"))
