import os
import subprocess
import sys
from unittest import mock

import pytest

from mptj_cli import main
from mptj_cli.run import command as run_command
from tests.cli.command import ENVIRONMENT
from tests.trainer.harness import planting


@pytest.fixture
def mptj_here(capfd, monkeypatch):
    """Runs `mptj` in this process, whose imports and fork server are warm."""
    # These would change the process for later tests.
    monkeypatch.setattr(main, "_need_trainer", lambda _: None)
    monkeypatch.setattr(run_command, "outlive_readers", lambda: None)
    monkeypatch.setattr(run_command.fork_server, "set_preload", lambda _: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mptj", *map(str, arguments)])
        capfd.readouterr()
        environment = mock.patch.dict(os.environ, ENVIRONMENT)
        with environment, planting(()), pytest.raises(SystemExit) as exited:
            main.main()
        return subprocess.CompletedProcess(sys.argv, exited.value.code, *capfd.readouterr())

    return run
