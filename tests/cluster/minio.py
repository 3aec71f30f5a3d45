"""A real S3 server on loopback."""

import secrets
from pathlib import Path
from typing import Self

import botocore.config
import botocore.session

from tests.cluster.machine import loopback
from tests.cluster.machine.daemon import Daemon, free_ports
from tests.cluster.machine.tools import tool


class Minio:
    """MinIO with its data in `state_dir`. `env` points an AWS client at it, and nowhere else."""

    def __init__(self, state_dir: Path) -> None:
        self.state_dir = state_dir.resolve()
        self._daemon = Daemon(self.state_dir, "minio")
        self._address = f"127.0.0.1:{free_ports(1)[0]}"
        self.url = f"http://{self._address}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "mptj",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self) -> Self:
        self._daemon.start(
            *(tool("minio"), "server", self.state_dir / "data", "--address", self._address),
            env={
                "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
                "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
                "MINIO_BROWSER": "off",
                "MINIO_UPDATE": "off",
                "MINIO_CALLHOME_ENABLE": "off",
            },
        )
        try:
            self._daemon.wait_until(lambda: loopback.answers(f"{self.url}/minio/health/cluster"))
        except BaseException:
            self._daemon.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._daemon.stop()

    def make_bucket(self, name: str) -> None:
        client = botocore.session.get_session().create_client(
            "s3",
            endpoint_url=self.url,
            region_name=self.env["AWS_DEFAULT_REGION"],
            aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            config=botocore.config.Config(proxies={}),
        )
        client.create_bucket(Bucket=name)
        client.close()
