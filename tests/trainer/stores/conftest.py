import pytest

from tests.trainer.stores import s3_proxy


@pytest.fixture
def proxy(minio, s3, monkeypatch):
    with s3_proxy.in_front_of(minio.url) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server
