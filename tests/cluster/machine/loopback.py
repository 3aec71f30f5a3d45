"""HTTP requests to the servers that the tests start."""

import functools
import ssl
import urllib.request
from pathlib import Path


@functools.lru_cache(maxsize=8)
def _opener(certificate: str | None) -> urllib.request.OpenerDirector:
    trust = ssl.create_default_context(cadata=certificate)
    no_proxy = urllib.request.ProxyHandler({})
    return urllib.request.build_opener(no_proxy, urllib.request.HTTPSHandler(context=trust))


def get(url: str, *, ca_file: Path | None = None, token: str | None = None) -> bytes:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    opener = _opener(ca_file.read_text() if ca_file else None)
    with opener.open(urllib.request.Request(url, headers=headers), timeout=30) as response:
        body: bytes = response.read()
    return body


def answers(url: str) -> bool:
    try:
        get(url)
    except OSError:
        return False
    return True
