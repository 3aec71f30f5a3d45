"""Running a command to its end."""

import os
import shlex
import subprocess
from collections.abc import Mapping


class ClusterError(RuntimeError):
    """Something the cluster needs has failed. The message is fit to show without a traceback."""


def run(
    *command: object,
    input: str | None = None,
    check: bool = True,
    env: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run with captured output and `env` added to ours. A failure's error quotes the output."""
    words = [str(word) for word in command]
    result = subprocess.run(
        words, input=input or "", capture_output=True, text=True, env={**os.environ, **(env or {})}
    )
    if check and result.returncode:
        output = f"{result.stdout[-3000:]}{result.stderr[-3000:]}".strip()
        raise ClusterError(f"`{shlex.join(words)}` exited with {result.returncode}:\n{output}")
    return result
