"""Downloads retry and resume, and apply Hugging Face's variables only to the hub. All servers are on loopback."""

import hashlib
import random
from types import SimpleNamespace

import pytest

from splatkin import SplatkinError
from splatkin.io.download import Download
from splatkin_dev.http_server import Response, serve_responses

CONTENT = random.Random(0).randbytes(200_000)


@pytest.fixture(autouse=True)
def delays_s(monkeypatch):
    """The delays before the retries, which are recorded instead of slept."""
    delays_s = []
    monkeypatch.setattr("splatkin.io.download.time", SimpleNamespace(sleep=delays_s.append))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("HF_TOKEN", "hf_example\n")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    return delays_s


def fetch_content(url):
    return Download(url, len(CONTENT), hashlib.sha256(CONTENT).hexdigest()).fetch("Fetching")


def get_header_values(server, name):
    return [request.headers[name] for request in server.requests]


def test_fetch_resumes_after_transient_errors(delays_s):
    with serve_responses(
        Response(503),
        Response(429, headers={"Retry-After": "7"}),
        Response(206, CONTENT, sent_byte_count=1000),
        Response(206, CONTENT[1000:], sent_byte_count=99_000),
        Response(200, CONTENT + b"surplus"),  # Ignores the Range header.
    ) as server:
        assert fetch_content(server.url) == CONTENT
    assert get_header_values(server, "Range") == [f"bytes={start}-199999" for start in (0, 0, 0, 1000, 100_000)]
    assert delays_s == [1, 7, 1, 1]


@pytest.mark.parametrize(
    ("response", "request_count", "message"),
    [
        (Response(503), 5, "status 503"),
        (Response(200, CONTENT, sent_byte_count=10), 5, "Could not download"),
        (Response(404), 1, "status 404"),
        (Response(401), 1, "HF_TOKEN may be invalid"),
        (Response(200, CONTENT[::-1]), 1, "wrong checksum"),
    ],
)
def test_fetch_reports_persistent_error_without_credentials(monkeypatch, response, request_count, message):
    with serve_responses(response) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("//", "//user:example@"))
        with pytest.raises(SplatkinError, match=f"{message}.*SPLATKIN_MODELS") as error_info:
            fetch_content("{hub}/file")
    assert len(hub.requests) == request_count
    assert "example" not in str(error_info.value)


def test_token_is_sent_only_to_hub(monkeypatch):
    with (
        serve_responses(Response(200, CONTENT)) as storage,
        serve_responses(
            Response(307, headers={"Location": "/renamed"}), Response(302, headers={"Location": storage.url})
        ) as hub,
    ):
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        assert fetch_content("{hub}/file") == CONTENT
        assert fetch_content(storage.url) == CONTENT
    assert get_header_values(hub, "Authorization") == ["Bearer hf_example"] * 2
    assert get_header_values(storage, "Authorization") == [None] * 2


def test_offline_mode_and_malformed_token_block_only_hub_requests(monkeypatch):
    with serve_responses(Response(200, CONTENT)) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_exam\nple")
        with pytest.raises(SplatkinError, match="HF_TOKEN contains"):
            fetch_content("{hub}/file")
        monkeypatch.setenv("HF_HUB_OFFLINE", "True")
        with pytest.raises(SplatkinError, match="HF_HUB_OFFLINE is set"):
            fetch_content("{hub}/file")
        assert not server.requests
        assert fetch_content(server.url) == CONTENT
