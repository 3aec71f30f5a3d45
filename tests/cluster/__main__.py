"""`python -m tests.cluster up|down|demo|prepare`. What needs Linux is imported late."""

import argparse
import functools
import sys

from tests.cluster import demo
from tests.cluster.machine import host
from tests.cluster.machine.commands import ClusterError

say = functools.partial(print, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m tests.cluster", description="The local cluster: see tests/cluster/README.md."
    )
    parser.add_argument("command", choices=["up", "down", "demo", "prepare"])
    command = parser.parse_args().command

    if obstacle := host.obstacle():
        if command == "prepare":
            say(f"The local cluster {obstacle}, so its tests will be skipped.")
            return 0
        if command != "demo":
            raise ClusterError(f"The local cluster {obstacle}.")
        say(f"The local cluster {obstacle}, so the same job is trained with `mptj run`.")
        return demo.without_cluster()

    from tests.cluster.local_cluster import LocalCluster, prepare

    cluster = LocalCluster(detached=True, say=say)
    if command == "prepare":
        prepare()
        return 0
    if command == "down":
        cluster.down()
        return 0

    cluster.up()
    say(
        f"The cluster runs until `make cluster-down`, with Prometheus at {cluster.prometheus.url}\n"
        f'  export KUBECONFIG="{cluster.kubeconfig}" PATH="{cluster.bin_dir}:$PATH"'
    )
    return demo.on_cluster(cluster) if command == "demo" else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ClusterError, TimeoutError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
