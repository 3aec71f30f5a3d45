"""A node: containerd, the kubelet and kube-proxy in namespaces of their own."""

import contextlib
import json
import os
import shlex
import shutil
import signal
from pathlib import Path

from tests.cluster.control_plane import ControlPlane
from tests.cluster.images import Images
from tests.cluster.machine import processes
from tests.cluster.machine.commands import ClusterError
from tests.cluster.machine.daemon import Daemon
from tests.cluster.machine.tools import tool
from tests.cluster.machine.waiting import wait_for
from tests.cluster.nodes import node_config
from tests.cluster.nodes.image_store import clone_store, import_images
from tests.cluster.nodes.network import Host, Network

PROGRAMS = ("containerd", "runc", "bridge", "nft", "ip", "kubelet")
PROXY_USER = "system:kube-proxy"
_SOCKET = "containerd/containerd.sock"


class Node:
    def __init__(self, host: Host, state_dir: Path, network: Network, detached: bool) -> None:
        self.name = host.name
        self.user = f"system:node:{host.name}"
        self.daemon = Daemon(state_dir / "logs", host.name, detached)
        self._host = host
        self._network = network
        self._folder = state_dir / "nodes" / host.name
        self._store = self._folder / "var/lib/containerd"

    def create(self, seed: Path, images: Images, control_plane: ControlPlane) -> None:
        """Lay out its disk, with a copy of the containerd root `seed`."""
        shutil.rmtree(self._folder, ignore_errors=True)
        clone_store(seed, self._store)
        (self._folder / "var/log").mkdir()
        (self._folder / "cni").mkdir()
        files = {
            "containerd.toml": node_config.containerd(
                self._folder, images.sandbox.name, tool("bridge").parent
            ),
            "cni/pods.conflist": json.dumps(node_config.cni(self._host)),
            "kubelet.json": json.dumps(node_config.kubelet()),
            "kube-proxy.json": json.dumps(
                node_config.kube_proxy(control_plane.kubeconfig_of(PROXY_USER))
            ),
            # Rootless mode is the one in which runc does without cgroups.
            "runc": f'#!/bin/sh\nexec {shlex.quote(str(tool("runc")))} --rootless=true "$@"\n',
        }
        for name, content in files.items():
            (self._folder / name).write_text(content)
        (self._folder / "runc").chmod(0o755)

    def start(self, control_plane: ControlPlane) -> None:
        self._network.set_cable(self.name, plugged=True)
        path = [*(str(tool(name).parent) for name in PROGRAMS), "/usr/sbin:/usr/bin:/sbin:/bin"]
        self.daemon.start(
            *self._network.enter(self.name),
            *("unshare", "--mount", "--propagation=private", "--uts", "--ipc"),
            *("--pid", "--fork", "--kill-child", "--mount-proc"),
            *("bash", Path(__file__).with_name("node_init.sh"), self._folder),
            env={
                "PATH": ":".join(path),
                "KUBECONFIG": str(control_plane.kubeconfig_of(self.user)),
                "NODE_IP": self._host.address,
            },
        )
        self.daemon.wait_until(lambda: self._init_pid() and self._has_own_containerd())

    def load(self, images: Images) -> None:
        if not self.daemon.pid:
            raise ClusterError(f"{self.name} is down; start it before loading images")
        import_images(images.all(), self._store, self._init_path("root/run") / _SOCKET)

    def kill(self) -> None:
        """End every process of the node, its pods included. Its mounts go with them."""
        if init := self._init_pid():
            with contextlib.suppress(ProcessLookupError):
                os.kill(init, signal.SIGKILL)
            # The kernel reports the death of process 1 only after that of all the others.
            wait_for(f"the processes of {self.name} to end", lambda: not self.daemon.pid)
        self.daemon.stop()

    def runtime_pid(self) -> int:
        """The host's id of its containerd."""
        programs = processes.children(self._init_pid() or 0)
        return next(p for p in programs if Path(f"/proc/{p}/comm").read_text() == "containerd\n")

    def erase(self) -> None:
        """Delete its disk, but for the logs."""
        shutil.rmtree(self._folder / "var/lib", ignore_errors=True)

    def _has_own_containerd(self) -> bool:
        # Until the node has mounted its own /run, a socket there would be the host's.
        run_dir = self._init_path("root/run")
        try:
            return not run_dir.samefile("/run") and (run_dir / _SOCKET).exists()
        except OSError:
            return False

    def _init_path(self, name: str) -> Path:
        return Path(f"/proc/{self._init_pid()}/{name}")

    def _init_pid(self) -> int | None:
        if not (pid := self.daemon.pid):
            return None
        return next(iter(processes.children(pid)), None)
