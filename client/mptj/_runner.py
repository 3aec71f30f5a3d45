"""Runs a script as Python would: `python -m mptj._runner FD FD path|module TARGET ARGUMENTS...`.

The first descriptor is the pipe to the rank's script runner. The second is only held open, which
tells the agent that this process, and its share of a GPU, is still there.
"""

import atexit
import gc
import os
import runpy
import sys
import traceback
from itertools import dropwhile
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType

from mptj import _link

_MOST_CHARACTERS = 64_000
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
"""Any other error in reading the script may be storage's, and pass."""


def _run(kind: str, target: str) -> None:
    """Run the script as `__main__`, which must outlast its threads and exit handlers."""
    script = sys.modules["__main__"] = ModuleType("__main__")
    if kind == "module":
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        return
    path = Path(target).absolute()
    script.__file__, sys.path[0] = str(path), str(path.resolve().parent)
    exec(compile(path.read_bytes(), path, "exec"), vars(script))


def _tell(error: BaseException) -> None:
    """Send an error at once. The exit can take long, and by then peers have failed too."""
    frames = traceback.extract_tb(error.__traceback__)
    has_run = any(frame.name == "<module>" for frame in frames)
    if isinstance(error, SystemExit) and error.__context__:
        error = error.__context__
        frames = traceback.extract_tb(error.__traceback__)
    own = list(dropwhile(lambda frame: frame.name != "<module>", frames)) or frames
    _link.send(
        kind="error",
        error=f"{type(error).__name__}: {error}"[:_MOST_CHARACTERS],
        places=[f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in own],
        traceback="".join(traceback.format_exception(error))[-_MOST_CHARACTERS:],
        never_ran=not (has_run or (isinstance(error, OSError) and not isinstance(error, _LASTING))),
    )


def _connect(line: int, held: int) -> None:
    def leave_both() -> None:
        if _link.connection:
            _link.connection.close()
            os.close(held)
        _link.connection = None

    for descriptor in (line, held):
        os.set_inheritable(descriptor, False)
    _link.connection = Connection(line)
    os.register_at_fork(after_in_child=leave_both)


def _end_gloo() -> None:
    """End a gloo process group that the script left open. Hugging Face's Trainer never ends one.

    A thread of gloo's that frees a tensor while Python shuts down aborts the process. The threads
    end only if nothing else still refers to the group.
    """
    dist = sys.modules.get("torch.distributed")
    if not (_link.connection and dist and dist.is_initialized()):
        return
    if "gloo" in (backends := dist.get_backend_config()) and "nccl" not in backends:
        gc.collect()  # A DDP model that is garbage still refers to the group.
        dist.destroy_process_group()


def main() -> None:
    line, held, kind, target, *arguments = sys.argv[1:]
    _connect(int(line), int(held))
    atexit.register(_end_gloo)  # It runs after the script's own handlers.
    sys.argv = [target, *arguments]
    try:
        _run(kind, target)
    except SystemExit as error:
        if error.code and (error.__context__ or not isinstance(error.code, int)):
            _tell(error)
        raise
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)  # The message may end this process.
        _tell(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
