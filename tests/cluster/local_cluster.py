"""Two real nodes, a control plane, DNS and Prometheus, with the chart installed."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from tests.cluster import control_plane
from tests.cluster.control_plane import ControlPlane, Endpoints
from tests.cluster.images import REPOSITORY, Images, build_images
from tests.cluster.machine import host, processes
from tests.cluster.machine.cache import locked
from tests.cluster.machine.commands import ClusterError
from tests.cluster.machine.daemon import Daemon
from tests.cluster.machine.tools import fetch, tool
from tests.cluster.machine.waiting import wait_for
from tests.cluster.nodes import node
from tests.cluster.nodes.image_store import seed_store
from tests.cluster.nodes.network import HOSTS, HUB, HUB_ADDRESS, Network
from tests.cluster.nodes.node import PROXY_USER, Node
from tests.cluster.prometheus import Prometheus, Series

SHARED_CLAIM = "mptj-demo"
OPERATOR_NAMESPACE = "mptj-system"

_PROGRAMS = (*control_plane.PROGRAMS, *node.PROGRAMS, "kubectl", "helm", "coredns", "prometheus")
_NODE_MONITOR_FLAGS = ("--node-monitor-grace-period=20s", "--node-monitor-period=2s")


def prepare() -> Images:
    """Fill the cache with all that a cluster needs."""
    if obstacle := host.obstacle():
        raise ClusterError(f"The local cluster {obstacle}.")
    with ThreadPoolExecutor() as pool:
        programs = pool.submit(fetch, *_PROGRAMS)
        images = build_images()
        programs.result()
    seed_store(images)
    return images


class LocalCluster:
    """The cluster whose state is in `state_dir`, whichever process started it.

    `values` are the chart's. Unless `detached`, it ends with the process that starts it.
    `say` is told of each slow step.
    """

    images: Images
    """What `up` or `reload` last put on the nodes."""

    def __init__(
        self,
        state_dir: Path = REPOSITORY / ".cluster",
        *,
        values: Mapping[str, object] | None = None,
        detached: bool = False,
        say: Callable[[str], object] = lambda _: None,
    ) -> None:
        self.state_dir = state_dir.resolve()
        self.kubeconfig = self.state_dir / "kubeconfig"
        self.bin_dir = self.state_dir / "bin"
        self.shared_dir = self.state_dir / "shared"
        self.values = dict(values or {})
        self._detached = detached
        self._say = say
        self._logs = self.state_dir / "logs"
        self._ports_file = self.state_dir / "ports.json"
        self._network = Network(self._logs, detached)
        self._nodes = {h.name: Node(h, self.state_dir, self._network, detached) for h in HOSTS}
        self._daemons = {
            name: Daemon(self._logs, name, detached)
            for name in ("relay", "coredns", "prometheus", *control_plane.PROGRAMS)
        }
        self.nodes = tuple(self._nodes)

    def __enter__(self) -> Self:
        try:
            self.up()
        except BaseException:
            self.down()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    @property
    def running(self) -> bool:
        daemons = [*self._daemons.values(), *(node.daemon for node in self._nodes.values())]
        return self._network.running and all(daemon.pid for daemon in daemons)

    def up(self) -> None:
        """Start the cluster, or reload it if it runs. What is left of a broken one is replaced."""
        self._say("Building the images (minutes the first time, then seconds)")
        self.images = prepare()
        with locked(self.state_dir / "cluster"):
            if not self.running:
                self._stop()
                try:
                    self._start()
                except BaseException:
                    self._stop()
                    raise
            self._deploy(REPOSITORY)

    def reload(self, source: Path = REPOSITORY) -> None:
        """Rebuild the images from a checkout, and upgrade to its chart with `values`."""
        self.images = build_images(source)
        self._deploy(source)

    def down(self) -> None:
        """Stop whatever runs. The logs and the shared claims' folders are kept."""
        with locked(self.state_dir / "cluster"):
            self._stop()

    def get(self, path: str, **query: str) -> Any:
        return self.control_plane.get(path, **query)

    def kubectl(
        self, *args: object, input: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        return self.control_plane.kubectl(*args, input=input, check=check)

    def helm(self, *args: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self.control_plane.helm(*args, check=check)

    def query(self, promql: str) -> list[Series]:
        return self.prometheus.query(promql)

    def query_range(self, promql: str, start: float, end: float, step: float = 1) -> list[Series]:
        """`start` and `end` are Unix times, and `step` is in seconds."""
        return self.prometheus.query_range(promql, start, end, step)

    def create_shared_claim(self, namespace: str, name: str = SHARED_CLAIM) -> Path:
        """Make a claim that both nodes share and any user may write to; return its folder."""
        folder = self.state_dir / "claims" / namespace / name
        self._bind_claim(namespace, name, folder)
        return folder

    def pod_pids(self, pod: str, namespace: str = "default") -> list[int]:
        """The host's ids for the processes in a pod's containers."""
        found = self.get(f"/api/v1/namespaces/{namespace}/pods/{pod}")
        return processes.of_pod(found["metadata"]["uid"])

    def runtime_pid(self, node: str) -> int:
        """The host's id of a node's containerd."""
        return self._nodes[node].runtime_pid()

    def enter(self, node: str) -> list[str]:
        """The prefix that runs a command in a node's network."""
        return self._network.enter(node)

    def kill_node(self, name: str) -> None:
        """Lose a node as to a power cut: its peers hear nothing, not even a closed connection."""
        self._network.set_cable(name, plugged=False)
        self._nodes[name].kill()

    def start_node(self, name: str) -> None:
        """Boot a killed node from its disk, and wait until it takes pods."""
        self._nodes[name].start(self.control_plane)
        self._wait_for_node(self._nodes[name])

    @contextlib.contextmanager
    def broken_link(self, one: str, other: str) -> Iterator[None]:
        """Nothing passes between two pods' addresses, or ranges, on different nodes."""
        self._network.set_link(one, other, broken=True)
        try:
            yield
        finally:
            self._network.set_link(one, other, broken=False)

    def wait_for_nodes(self) -> None:
        """Wait until both nodes take pods, which after an outage may be in a minute."""
        for each in self._nodes.values():
            self._wait_for_node(each)

    def stop_api_server(self) -> None:
        self.control_plane.stop_api_server()

    def start_api_server(self) -> None:
        self.control_plane.start_api_server()

    @property
    def control_plane(self) -> ControlPlane:
        enter = self._network.enter(HUB)
        return ControlPlane(
            self.state_dir,
            controller_manager_flags=_NODE_MONITOR_FLAGS,
            endpoints=Endpoints(self._port("api"), 2379, 2380, HUB_ADDRESS, enter),
            detached=self._detached,
        )

    @property
    def prometheus(self) -> Prometheus:
        return Prometheus(self._daemons["prometheus"], self._port("prometheus"))

    def _port(self, name: str) -> int:
        port: int = json.loads(self._ports_file.read_text())[name]
        return port

    def _start(self) -> None:
        self._say("Starting the control plane, two nodes and Prometheus")
        shutil.rmtree(self._logs, ignore_errors=True)
        self._network.start()
        self._start_relay()
        plane, nodes, seed = self.control_plane, self._nodes.values(), seed_store(self.images)
        with ThreadPoolExecutor() as pool:
            disks = pool.map(lambda node: node.create(seed, self.images, plane), nodes)
            plane.start(
                [(PROXY_USER, "system:proxies"), *((n.user, "system:nodes") for n in nodes)]
            )
            list(disks)
        for each in nodes:
            each.start(plane)
        self._start_dns()
        self.prometheus.start(
            self.state_dir / "prometheus", plane.kubeconfig_of("admin"), self._network.enter(HUB)
        )
        self._bind_claim("default", SHARED_CLAIM, self.shared_dir)
        self.bin_dir.mkdir(exist_ok=True)
        for name in ("kubectl", "helm"):
            (self.bin_dir / name).unlink(missing_ok=True)
            (self.bin_dir / name).symlink_to(tool(name))
        self.wait_for_nodes()

    def _stop(self) -> None:
        for each in self._nodes.values():
            each.kill()
            each.erase()
        for daemon in reversed(self._daemons.values()):
            daemon.stop()
        self._network.stop()
        self.kubeconfig.unlink(missing_ok=True)
        for name in ("etcd", "prometheus", "secrets", "client-cache"):
            shutil.rmtree(self.state_dir / name, ignore_errors=True)

    def _start_relay(self) -> None:
        with contextlib.ExitStack() as stack:
            listeners = {
                name: stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                for name in ("api", "prometheus")
            }
            ports = {name: listener.getsockname()[1] for name, listener in listeners.items()}
            self._ports_file.write_text(json.dumps(ports))
            descriptors = [listener.fileno() for listener in listeners.values()]
            self._daemons["relay"].start(
                *self._network.enter(HUB),
                *(sys.executable, "-P", Path(__file__).with_name("relay.py"), *descriptors),
                pass_fds=descriptors,
            )

    def _start_dns(self) -> None:
        kubeconfig = json.dumps(str(self.control_plane.kubeconfig_of("admin")))
        corefile = self.state_dir / "Corefile"
        corefile.write_text(
            ". {\n"
            "  kubernetes cluster.local in-addr.arpa ip6.arpa {\n"
            f"    kubeconfig {kubeconfig} mptj\n"
            "  }\n"
            "}\n"
        )
        dns = self._daemons["coredns"]
        dns.start(*self._network.enter(HUB), tool("coredns"), "-conf", corefile)
        dns.wait_until(lambda: "CoreDNS-" in dns.log.read_text())

    def _wait_for_node(self, node: Node) -> None:
        def takes_pods() -> bool:
            listed = self.get("/api/v1/nodes", fieldSelector=f"metadata.name={node.name}")
            return any(map(_takes_pods, listed["items"]))

        node.daemon.wait_until(takes_pods)

    def _bind_claim(self, namespace: str, name: str, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        volume_name = f"{namespace}.{name}"
        size = {"storage": "100Gi"}
        terms = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume = {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": volume_name},
            "spec": {**terms, "capacity": size, "hostPath": {"path": str(folder)}},
        }
        claim = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": name, "namespace": namespace},
            "spec": {**terms, "resources": {"requests": size}, "volumeName": volume_name},
        }
        for manifest in (volume, claim):
            self.kubectl("apply", "-f", "-", input=json.dumps(manifest))
        path = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}"
        wait_for(f"claim {name} to be bound", lambda: self.get(path)["status"]["phase"] == "Bound")

    def _deploy(self, source: Path) -> None:
        self._say("Installing the chart")
        for each in self._nodes.values():
            each.load(self.images)
        self._install_chart(source / "charts/mptj")

    def _install_chart(self, chart: Path) -> None:
        images = {"operator": self.images.operator, "trainer": self.images.trainer}
        values = self.state_dir / "values.json"
        values.write_text(json.dumps(self.values))
        self.helm(
            "upgrade",
            "mptj",
            chart,
            "--install",
            "--create-namespace",
            f"--namespace={OPERATOR_NAMESPACE}",
            f"--values={values}",
            *(
                f"--set-string={role}.image.repository={image.repository},"
                f"{role}.image.tag={image.tag}"
                for role, image in images.items()
            ),
        )
        in_namespace = ("--namespace", OPERATOR_NAMESPACE)
        rollout = ("rollout", "status", "deployment", *in_namespace, "--timeout=120s")
        if self.kubectl(*rollout, check=False).returncode:
            pods = self.kubectl("get", "pods", *in_namespace).stdout
            logs = self.kubectl(
                "logs", *in_namespace, "--selector=pod-template-hash", "--tail=40", check=False
            )
            raise ClusterError(f"The operator did not start:\n{pods}{logs.stdout}{logs.stderr}")


def _takes_pods(node: dict[str, Any]) -> bool:
    conditions = {each["type"]: each["status"] for each in node["status"].get("conditions", ())}
    taints = (taint["key"] for taint in node["spec"].get("taints", ()))
    is_tainted = any(key.startswith("node.kubernetes.io/") for key in taints)
    return conditions.get("Ready") == "True" and not is_tainted
