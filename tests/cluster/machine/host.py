"""Whether this machine can run the local cluster. Importable on any system."""

import os
import shutil
import subprocess
import sys

_PROGRAMS = ("apt-get", "dpkg", "findmnt", "nsenter", "openssl", "setpriv", "unshare")


def obstacle() -> str | None:
    """Why it can't, as the end of a sentence that begins "The local cluster"."""
    if sys.platform != "linux":
        return "needs Linux"
    if os.geteuid() != 0:
        return "needs root"
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        return f"needs a Debian-like system with {', '.join(missing)}"
    probe = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "true"]
    if subprocess.run(probe, capture_output=True).returncode:
        return "needs the right to create namespaces, as a privileged container has"
    return None
