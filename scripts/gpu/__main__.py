"""`make gpu` and its parts, from a checkout alone. CONTRIBUTING.md tells how to use them."""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from scripts.gpu import parts, wheels
from scripts.gpu.limits import ending_descendants
from tests.cluster.machine.commands import ClusterError

_TIDYING_SECONDS = 10


def run_part(part: str, minutes: float, more: list[str]) -> bool:
    deadline = time.monotonic() + 60 * minutes - _TIDYING_SECONDS
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="mptj-gpu-", ignore_cleanup_errors=True) as scratch,
        ending_descendants(),
    ):
        parts.use_scratch(Path(scratch))
        if not parts.machine_is_ready(deadline):
            return False
        if part == "tests":
            return parts.tests(deadline, Path(scratch), more)
        return parts.table(deadline, more)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("wheels").add_argument("python_version")
    for part in ("tests", "table"):
        command = commands.add_parser(part)
        command.add_argument("minutes", type=float)
        command.add_argument("more", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    try:
        if args.command == "wheels":
            wheels.gather(args.python_version)
            return 0
        return int(not run_part(args.command, args.minutes, args.more))
    except ClusterError as error:
        sys.exit(f"{error}\n`make gpu-wheels GPU_PYTHON_VERSION=3.x` names the wheels' Python.")


if __name__ == "__main__":
    sys.exit(main())
