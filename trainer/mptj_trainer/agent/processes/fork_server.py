"""The process that has done a round's imports. This file has no slow ones, so it can go first."""

import json
import multiprocessing
import multiprocessing.forkserver
import os
from contextlib import suppress

VARIABLE = "MPTJ_PRELOAD"
"""How the server learns of further modules."""
_STORE_CLIENTS = {"s3://": "s3fs", "gs://": "gcsfs"}
_OWN_SESSION = "mptj_trainer.agent.processes.own_session"
_COMPILER = "torch._inductor.compile_fx"

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload([_OWN_SESSION, "mptj_trainer.training.preload"])


def also_import(*modules: str) -> None:
    """It has no effect once the server runs."""
    os.environ[VARIABLE] = " ".join(sorted({*os.environ.get(VARIABLE, "").split(), *modules}))


def modules_for(assignment: str) -> list[str]:
    """What only some jobs need, and each of their rounds would otherwise import again."""
    clients = [module for scheme, module in _STORE_CLIENTS.items() if f'"{scheme}' in assignment]
    return clients + [_COMPILER] * (json.loads(assignment).get("device") == "cuda")


def serve_a_script() -> None:
    """With none of the trainer's imports, which its image may lack. Call it before any round."""
    context.set_forkserver_preload([_OWN_SESSION, "mptj_trainer.script.preload"])


def warm_up(assignment: str = "{}") -> None:
    """Begin the imports, so that they overlap the wait for a roster. Returns at once."""
    if "script" in json.loads(assignment).get("spec", ()):
        serve_a_script()
    also_import(*modules_for(assignment))
    multiprocessing.forkserver.ensure_running()


def wait_until_warm() -> None:
    """Block until the imports are over. If they failed, the first round says so."""
    with suppress(OSError, EOFError):
        process = context.Process(name="trial")
        process.start()
        process.join()
