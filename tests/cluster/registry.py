"""A real image registry on loopback."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from tests.cluster.machine import loopback
from tests.cluster.machine.daemon import Daemon, free_ports
from tests.cluster.machine.tools import tool

_HOST = "host"


class Registry:
    """Distribution, without TLS and with its data in `state_dir`."""

    def __init__(self, state_dir: Path) -> None:
        self.state_dir = state_dir.resolve()
        self.address = f"127.0.0.1:{free_ports(1)[0]}"
        self._config = self.state_dir / "config.json"
        self._root = self.state_dir / "docker/registry/v2"
        self._daemons: dict[str, Daemon] = {}

    def __enter__(self) -> Self:
        self.state_dir.mkdir(parents=True, exist_ok=True)
        storage = {"filesystem": {"rootdirectory": str(self.state_dir)}}
        config = {"version": "0.1", "storage": storage, "http": {"addr": self.address}}
        self._config.write_text(json.dumps(config))
        try:
            self.serve(_HOST, [])
            url = f"http://{self.address}/v2/"
            self._daemons[_HOST].wait_until(lambda: loopback.answers(url))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for daemon in self._daemons.values():
            daemon.stop()

    def serve(self, name: str, enter: Sequence[str]) -> None:
        """Serve the same data at the same address, in the network that the prefix `enter` joins."""
        daemon = self._daemons[name] = Daemon(self.state_dir, name)
        daemon.start(*enter, tool("docker-registry"), "serve", self._config)
        daemon.wait_until(lambda: "listening on" in daemon.log.read_text())

    def manifest(self, repository: str, tag: str) -> Any:
        link = self._root / "repositories" / repository / "_manifests/tags" / tag / "current/link"
        return json.loads(self._data(link.read_text().removeprefix("sha256:")).read_text())

    def blobs_sent(self, name: str, repository: str) -> set[str]:
        """The digests that were downloaded in one of the networks given to `serve`."""
        download = rf'"GET /v2/{repository}/blobs/(sha256:\w+)\S* HTTP/1.1" 200'
        return set(re.findall(download, self._daemons[name].log.read_text()))

    def hold(self, repository: str, blobs: Iterable[Path]) -> None:
        """Have files that are named by their digests, as after an earlier push, without copying."""
        for blob in blobs:
            data = self._data(blob.name)
            link = self._root / "repositories" / repository / "_layers/sha256" / blob.name / "link"
            for path in (data, link):
                path.parent.mkdir(parents=True, exist_ok=True)
            if not data.exists():
                data.symlink_to(blob)
            link.write_text(f"sha256:{blob.name}")

    def _data(self, digest: str) -> Path:
        return self._root / "blobs/sha256" / digest[:2] / digest / "data"
