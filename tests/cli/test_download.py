import hashlib
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from ageflow.data.downloads import fetch_pinned_file
from ageflow.errors import AgeflowError

CONTENT = b"weights"
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(monkeypatch):
    """A local server for the test's directory, which records the paths of its requests."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            server.requests.append(self.path)

    Path("good").write_bytes(CONTENT)
    Path("altered").write_bytes(b"other")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_fetch_uses_first_mirror_with_pinned_checksum_and_then_cache(server):
    urls = [f"{server.url}/{name}" for name in ("missing", "altered", "good")]
    for _ in range(2):
        assert fetch_pinned_file(urls, SHA256, Path("cache/w")).read_bytes() == CONTENT
    assert server.requests == ["/missing", "/altered", "/good"]


def test_fetch_writes_nothing_with_wrong_checksum(server):
    with pytest.raises(AgeflowError, match="altered: wrong checksum"):
        fetch_pinned_file([f"{server.url}/altered"], SHA256, Path("w"))
    assert not Path("w").exists()


def test_fetch_replaces_damaged_cache_entry(server):
    assert (
        fetch_pinned_file([f"{server.url}/good"], SHA256, Path("altered")).read_bytes() == CONTENT
    )


def test_fetch_makes_no_request_in_offline_mode(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fetch_pinned_file([server.url], SHA256, Path("good")) == Path("good")
    with pytest.raises(AgeflowError, match="does not exist, and HF_HUB_OFFLINE"):
        fetch_pinned_file([f"{server.url}/good"], SHA256, Path("w"))
    assert server.requests == []


def test_download_command_fills_detector_cache(cli, server, model_file, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "torch")
    monkeypatch.setattr("ageflow.locate.weights._SHA256", SHA256)
    monkeypatch.setattr("ageflow.locate.weights._URLS", [f"{server.url}/altered"])
    result = cli("download", "--model", model_file)
    assert (result.code, "wrong checksum" in result.err) == (2, True)
    monkeypatch.setattr("ageflow.locate.weights._URLS", [f"{server.url}/good"])
    result = cli("download", "--model", model_file)
    path = Path("torch/hub/checkpoints/yunet_final.pth")
    assert (result.code, str(path) in result.out, path.read_bytes()) == (0, True, CONTENT)
