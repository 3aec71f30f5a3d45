"""What torchrun runs in each rank of a script's job: `rank.py LAUNCH.json`."""

import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from torch._C._distributed_c10d import PrefixStore, TCPStore

from mptj_trainer.ranks.channel import Channel, Launch, end_of
from mptj_trainer.ranks.faults import ending_for
from mptj_trainer.script import surroundings
from mptj_trainer.script.agreement import Agreement
from mptj_trainer.script.runner import ScriptRunner


def main(launch_file: Path) -> None:
    # A forked rank inherits torchrun's handlers, and the script would inherit what is ignored.
    for caught in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(caught, signal.SIG_DFL)
    launch, rank = Launch.model_validate_json(launch_file.read_text()), int(os.environ["RANK"])
    channel = Channel(launch.socket_path, rank)
    script = launch.assignment.any_spec().script
    assert script is not None
    try:
        environment = surroundings.prepare(launch.assignment, launch.roster.round)
        channel.send(claimed=True)
        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        size = int(os.environ["WORLD_SIZE"])
        agreement = Agreement(PrefixStore("mptj-script", store), rank, size)
        # The runner outlives an error: its closed pipe would tell the script to stop and save.
        runner = ScriptRunner(launch.roster, rank, channel, agreement)
        if runner.run(script, environment):
            os._exit(0)
    except Exception as error:
        ending = ending_for(error, launch.roster.round)
        channel.send(ending=ending, traceback=end_of(traceback.format_exc()))
    threading.Event().wait()  # The agent ends us, and the script too.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
