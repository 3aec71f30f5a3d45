"""Plants' ways between a rank and its storage."""

import contextvars
import os
from functools import partial
from importlib import import_module

from tests.trainer import plants
from tests.trainer.stores.s3_proxy import FAULT_HEADER

CHANGES = ("mkdir", "replace", "unlink", "rmdir", "write", "truncate", "fsync")
_OF_OS = (*CHANGES[:4], "fsync", "open", "stat", "lstat", "scandir", "listdir")


class _File:
    def __init__(self, file, through):
        self._file, self._through = file, through

    def __getattr__(self, name):
        found = getattr(self._file, name)
        reaches_disk = name in ("read", "readinto", "write", "flush", "truncate")
        return partial(self._through, name, found) if reaches_disk else found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()


def on_disk(folder, gate):
    """Each call on a file beneath the folder goes through `gate(name, path, call)`."""

    def path_of(target, dir_fd=None):
        if isinstance(target, int):
            return os.readlink(f"/proc/self/fd/{target}")  # noqa: PTH115
        return os.fsdecode(target) if dir_fd is None else f"{path_of(dir_fd)}/{target}"

    def through(path, name, call, *args, **kwargs):
        call = partial(call, *args, **kwargs)
        return gate(name, path, call) if path.startswith(folder) else call()

    def of_os(name, original, *args, **kwargs):
        path = path_of(args[0], kwargs.get("dir_fd")) if args else ""
        return through(path, name, original, *args, **kwargs)

    def open_file(original, target, *args, **kwargs):
        path = "" if isinstance(target, int) else path_of(target)
        file = through(path, "open", original, target, *args, **kwargs)
        return _File(file, partial(through, path)) if path.startswith(folder) else file

    for name in _OF_OS:
        plants.around(f"os:{name}", partial(of_os, name))
    for target in ("builtins:open", "io:open"):
        plants.around(target, open_file)


def on_s3(caller, fault_for):
    """The proxy fails a request as `fault_for(caller(), method, url)` says."""
    called_from = contextvars.ContextVar("called_from")

    def sync(original, *args, **kwargs):
        called_from.set(caller())  # The client's event loop gets a copy of this thread's context.
        return original(*args, **kwargs)

    def send(original, session, request):
        if fault := fault_for(called_from.get(), request.method, request.url):
            request.headers[FAULT_HEADER] = fault
        return original(session, request)

    plants.around("fsspec.asyn:sync", sync)
    plants.around("aiobotocore.httpsession:AIOHTTPSession.send", send)


@plants.plant
def no_retries_in_the_client():
    """They would hide a short fault, and make a long one slow to show."""
    os.environ["AWS_MAX_ATTEMPTS"] = "1"
    import_module("s3fs").S3FileSystem.retries = 1
    plants.around("asyncio:sleep", lambda original, _: original(0))


@plants.plant
def before_step(step, action):
    """Once, when the saves before it are committed."""

    def wrapper(original, loop, number, share):
        if number == step:
            loop.saving.checkpointer.wait()
            if plants.rank() == 0:
                action()
        return original(loop, number, share)

    plants.around(plants.STEP, wrapper)
