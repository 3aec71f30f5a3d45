"""The quickstart, from an empty machine to a trained model and its metrics."""

import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from tests.cluster.machine.waiting import wait_for

if TYPE_CHECKING:
    from tests.cluster.local_cluster import LocalCluster

_JOB = "quickstart"
_MANIFEST = Path(__file__).resolve().parents[2] / "examples" / "quickstart.yaml"
_METRICS = ("mptj_loss", "mptj_tokens_per_second", "mptj_loss_scale")
_MPTJ = Path(sys.executable).with_name("mptj")


def without_cluster() -> int:
    return subprocess.run([_MPTJ, "run", _MANIFEST, "--output", f"output/{_JOB}"]).returncode


def on_cluster(cluster: "LocalCluster") -> int:
    # A job that finds its run finished in the output folder would have nothing to show.
    output = cluster.shared_dir / _JOB
    cluster.kubectl("delete", "-f", _MANIFEST, "--ignore-not-found", "--cascade=foreground")
    shutil.rmtree(output, ignore_errors=True)

    started = time.time()
    print(cluster.kubectl("apply", "-f", _MANIFEST).stdout, end="", flush=True)
    environment = {**os.environ, "KUBECONFIG": str(cluster.kubeconfig)}
    if status := subprocess.run([_MPTJ, "watch", _JOB], env=environment).returncode:
        print(f"The workers' logs: kubectl logs -l mptj.dev/job={_JOB}", file=sys.stderr)
        return status

    labels = f'namespace="default",training_job="{_JOB}"'
    wait_for(
        "Prometheus to scrape the finished job",
        lambda: cluster.query(f'mptj_job_phase{{{labels},phase="Succeeded"}} == 1'),
    )
    print(f"\nFrom Prometheus, at {cluster.prometheus.url}:")
    for metric in _METRICS:
        window = math.ceil(time.time() - started)
        found = cluster.query(f"last_over_time({metric}{{{labels}}}[{window}s])")
        print(f"  {metric}{{{labels}}} {f'{found[0].value:g}' if found else 'has no samples'}")
        status = status or int(not found)
    print(f"\nThe model is in {output / 'model'}")
    return status
