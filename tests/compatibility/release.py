"""The last release's source, from this repository's history."""

import json
import os
import sys
import tarfile
from pathlib import Path

from tests.cluster.machine.cache import cached
from tests.cluster.machine.commands import ClusterError, run

COMMIT = "0c12e3f"
PACKAGES = ("api", "operator", "trainer", "cli")
_REPOSITORY = Path(__file__).parents[2]


def checkout() -> Path:
    def unpack(folder: Path) -> None:
        archive = folder / "release.tar"
        try:
            run("git", "-C", _REPOSITORY, "archive", f"--output={archive}", COMMIT)
        except ClusterError as error:
            raise ClusterError(f"{error}\nA shallow clone needs `git fetch --unshallow`.") from None
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
        archive.unlink()

    return cached(f"release-{COMMIT}", unpack)


def evaluate(imports: str, expression: str, given):
    """What the release's own code makes of `given`. Both ways, values travel as JSON."""
    script = f"import json, sys; {imports}; given = json.loads(sys.argv[1]); "
    script += f"print(json.dumps({expression}))"
    path = os.pathsep.join(str(checkout() / package) for package in PACKAGES)
    done = run(sys.executable, "-c", script, json.dumps(given), env={"PYTHONPATH": path})
    return json.loads(done.stdout)
