"""The Hub's real client, against a stand-in for the Hub on loopback."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

from mptj_api.errors import BadInputError
from mptj_trainer.stores import outages
from mptj_trainer.stores.model_sources import ModelSource, pin_revision

COMMIT = "c" * 40
CONFIG = b'{"model_type": "llama"}'
LARGE = {"xetHash": "a" * 64, "lfs": {"size": len(CONFIG), "oid": "a" * 64, "pointerSize": 1}}
LISTING = [
    {"type": "file", "path": path, "size": len(CONFIG), "oid": oid * 40, **more}
    for path, oid, more in [
        ("config.json", "e", {}),
        ("README.md", "f", {}),
        ("model.safetensors", "b", LARGE),
    ]
]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        refused = self.server.refusals and "team/model" in self.path
        status, headers = self.server.refusals.pop(0) if refused else (200, {})
        if "/tree/" in self.path and status == 200:
            body = json.dumps(LISTING).encode()
        elif "xet-read-token" in self.path:
            url, expiry = f"{constants.ENDPOINT}/xet", 2**32
            body = json.dumps({"casUrl": url, "accessToken": "t", "exp": expiry}).encode()
            headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "t"}
            headers["X-Xet-Token-Expiration"] = expiry
        elif self.path.startswith("/xet"):
            status, body = self.server.xet_status, b"{}"
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "team/model", "sha": COMMIT}).encode()
        else:
            body, headers = CONFIG, headers | {"X-Repo-Commit": COMMIT, "ETag": "e" * 40}
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_POST = do_GET


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """This process waits as a rank does, but only notes its pauses."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.refusals, server.pauses = 0, [], []
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(outages, "_patience", outages._Patience(slow_seconds=30))
        clock = SimpleNamespace(monotonic=outages.time.monotonic, sleep=server.pauses.append)
        monkeypatch.setattr(outages, "time", clock)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_that_is_busy_is_waited_for_as_long_as_it_says(hub):
    hub.refusals = [
        (429, {"Retry-After": "70"}),
        (429, {"RateLimit": '"api";r=0;t=200'}),
        (503, {}),
    ]
    assert pin_revision("hf://team/model") == COMMIT
    assert hub.pauses == pytest.approx([70, 200, 0], abs=1)


def test_a_download_waits_too(hub, tmp_path):
    hub.refusals = [(429, {"Retry-After": "70"})]
    folder = ModelSource("hf://team/model", "main").small_files(tmp_path)
    assert ((folder / "config.json").read_bytes(), hub.pauses) == (
        CONFIG,
        [pytest.approx(70, abs=1)],
    )


@pytest.mark.parametrize(("status", "outcome"), [(429, "waits"), (503, "waits"), (404, "CAS")])
def test_the_store_of_large_files_is_waited_for_too(hub, tmp_path, monkeypatch, status, outcome):
    def pause(_):
        raise RuntimeError("waits")

    hub.xet_status = status
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(outages.time, "sleep", pause)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms")
    with pytest.raises(RuntimeError, match=outcome):
        ModelSource("hf://team/model", COMMIT).weights(lambda: None)


def test_a_cache_that_lacks_the_weights_does_not_stand_in_for_a_busy_hub(hub):
    hf_hub_download("team/model", "config.json", revision=COMMIT)
    hub.refusals = [(429, {})] * 2
    assert ModelSource("hf://team/model", COMMIT).weights(lambda: None).exists("model.safetensors")


@pytest.mark.parametrize("status", [403, 507])  # Which the client does not retry by itself.
def test_the_card_and_licence_are_not_waited_for(hub, tmp_path, status):
    source, warnings = ModelSource("hf://team/model", COMMIT), []
    source.small_files(tmp_path)
    hub.refusals = [(status, {})]
    assert source.side_files(warnings.append) == {"config.json": CONFIG}
    assert "lacks the licence" in warnings.pop()
    expected = {"config.json": CONFIG, "README.md": CONFIG}
    assert source.side_files(warnings.append) == expected | {"model.safetensors": None}
    hub.refusals = [(status, {})]
    assert (source.side_files(warnings.append), warnings, hub.pauses) == (expected, [], [])


def test_a_licence_that_fails_after_the_card_is_missed_aloud(hub, tmp_path, monkeypatch):
    source, warnings = ModelSource("hf://team/model", COMMIT), []
    source.small_files(tmp_path)
    hf_hub_download("team/model", "README.md", revision=COMMIT)
    monkeypatch.setitem(globals(), "LISTING", [*LISTING, LISTING[1] | {"path": "LICENSE"}])
    hub.refusals = [(200, {}), (403, {})]
    assert "LICENSE" not in source.side_files(warnings.append)
    assert "lacks the licence" in warnings.pop()


def test_offline_the_card_is_not_asked_for(hub, tmp_path, monkeypatch):
    source = ModelSource("hf://team/model", COMMIT)
    source.small_files(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests = 0
    source.add_named_templates(tmp_path)
    assert (source.side_files(lambda _: None), hub.requests) == ({"config.json": CONFIG}, 0)


def test_named_templates_are_the_only_subfolder_that_is_fetched(hub, tmp_path, monkeypatch):
    names = ["additional_chat_templates/tool_use.jinja", "onnx/config.json"]
    monkeypatch.setitem(
        globals(), "LISTING", [*LISTING, *(LISTING[0] | {"path": n} for n in names)]
    )
    source = ModelSource("hf://team/model", COMMIT)
    source.add_named_templates(folder := source.small_files(tmp_path))
    assert list(folder.glob("*/*")) == [folder / names[0]]


def test_a_model_without_named_templates_gets_no_warning(hub, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [caplog.handler])
    source = ModelSource("hf://team/model", COMMIT)
    source.add_named_templates(source.small_files(tmp_path))
    assert caplog.messages == []


def test_a_model_that_does_not_exist_is_not_waited_for(hub):
    hub.refusals = [(404, {})]
    with pytest.raises(BadInputError, match="does not exist"):
        pin_revision("hf://team/model")


@pytest.mark.parametrize("offline", [False, True])
def test_a_commit_that_is_in_the_cache_needs_no_call(hub, tmp_path, monkeypatch, offline):
    uri = f"hf://team/model@{COMMIT}"
    ModelSource(uri).small_files(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    hub.requests = 0
    folder = ModelSource(uri, pin_revision(uri)).small_files(tmp_path)
    assert ((folder / "config.json").read_bytes(), hub.requests) == (CONFIG, 0)


def test_a_branch_cannot_be_pinned_offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(BadInputError, match="name a commit"):
        pin_revision("hf://team/model")
