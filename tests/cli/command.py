"""The installed `mptj` command, as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path

import yaml

MPTJ = Path(sys.executable).with_name("mptj")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "COLUMNS": "80"}


def write_job(path, spec, name="test"):
    head = {"apiVersion": "mptj.dev/v1alpha1", "kind": "MixedPrecisionTrainingJob"}
    path.write_text(yaml.safe_dump(head | {"metadata": {"name": name}, "spec": spec}))
    return path


def mptj(*arguments, cwd=None, env=None):
    command = [MPTJ, *map(str, arguments)]
    env = os.environ | ENVIRONMENT | (env or {})
    return subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd)


def start(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen([MPTJ, *map(str, arguments)], env=os.environ | ENVIRONMENT, **options)
