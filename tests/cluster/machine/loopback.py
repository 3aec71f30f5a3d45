"""HTTP requests to the servers that the tests start."""

import urllib.request

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url: str) -> bytes:
    with _direct.open(url, timeout=30) as response:
        body: bytes = response.read()
    return body


def answers(url: str) -> bool:
    try:
        get(url)
    except OSError:
        return False
    return True
