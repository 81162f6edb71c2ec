"""HTTP downloads that are retried, resumed and verified by SHA-256."""

import hashlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from splatkin.errors import SplatkinError
from splatkin.progress import log_message, track_progress

_PROGRESS_STEP_BYTES = 2**20
_CONNECT_TIMEOUT_S = 15
_READ_TIMEOUT_S = 120
_RETRY_DELAYS_S = (1, 2, 4, 8)  # For consecutive attempts that receive no new bytes.
_MAX_RETRY_AFTER_S = 60
_RETRIED_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_HUB_PLACEHOLDER = "{hub}"
_DEFAULT_HUB_URL = "https://huggingface.co"


class DownloadError(SplatkinError):
    """`cause` is the message without the remedy."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"{self.cause} Check the network and the settings for that source, "
            "or set SPLATKIN_MODELS to a directory with the model files."
        )


@dataclass(frozen=True)
class Download:
    """The first `size` bytes of the file at `url`."""

    url: str  # A leading "{hub}" is replaced by `HF_ENDPOINT`, or by the Hugging Face URL if that is unset.
    size: int
    sha256: str

    def fetch(self, label: str) -> bytes:
        """Download the bytes and verify their checksum. `label` is the text of the progress bar."""
        url = self.url
        headers = {"User-Agent": "splatkin", "Accept-Encoding": "identity"}
        if url.startswith(_HUB_PLACEHOLDER):
            hub_url = os.environ.get("HF_ENDPOINT") or _DEFAULT_HUB_URL
            url = hub_url.rstrip("/") + url.removeprefix(_HUB_PLACEHOLDER)
            if is_flag_set("HF_HUB_OFFLINE"):
                raise DownloadError(f"Could not download {_redact_url(url)}, because HF_HUB_OFFLINE is set.")
            headers |= _get_hub_authorization()
        content = bytearray()
        chunks = _iter_chunks(url, headers, self.size)
        for offset in track_progress(range(0, self.size, _PROGRESS_STEP_BYTES), label):
            while len(content) < min(offset + _PROGRESS_STEP_BYTES, self.size) and (chunk := next(chunks, None)):
                content += chunk
        content += b"".join(chunks)  # Exhausting the generator closes the connection.
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise DownloadError(
                f"The download of {_redact_url(url)} is truncated or has the wrong checksum "
                f"(received {len(content):,} of {self.size:,} bytes)."
            )
        return bytes(content)


def is_flag_set(variable_name: str) -> bool:
    """Return whether the environment variable `variable_name` has a value that means true."""
    return os.environ.get(variable_name, "").lower() in ("1", "on", "true", "yes")


def _get_hub_authorization() -> dict[str, str]:
    """Return the Authorization header for `HF_TOKEN`, or no header if that is unset."""
    token = os.environ.get("HF_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):  # The HTTP client's error message would contain the token.
        raise SplatkinError("HF_TOKEN contains a character that is not printable ASCII. Correct it, or unset it.")
    return {"Authorization": f"Bearer {token}"} if token else {}


def _redact_url(url: str) -> str:
    """Return `url` without its user name and password."""
    scheme, separator, remainder = url.partition("//")
    authority, slash, path = remainder.partition("/")
    return f"{scheme}{separator}{authority.rpartition('@')[2]}{slash}{path}"


def _iter_chunks(url: str, headers: dict[str, str], size: int) -> Iterator[bytes]:
    """Yield up to `size` bytes of `url` in non-empty chunks. After a transient error, request the remaining bytes."""
    import httpx2  # Only a first run needs it, and its import is slow.

    timeout = httpx2.Timeout(_READ_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S)
    received_count = 0
    retry_delays_s = iter(_RETRY_DELAYS_S)
    while True:
        range_header = {"Range": f"bytes={received_count}-{size - 1}"}
        retry_after_s = 0
        try:
            # httpx2 removes the Authorization header from a redirect to another origin.
            with httpx2.stream(
                "GET", url, headers=headers | range_header, timeout=timeout, follow_redirects=True
            ) as response:
                if response.is_success:
                    # A server that ignores the Range header sends the whole file.
                    offset = received_count if response.status_code == httpx2.codes.PARTIAL_CONTENT else 0
                    for chunk in response.iter_bytes():
                        if new_bytes := chunk[received_count - offset : size - offset]:
                            received_count += len(new_bytes)
                            retry_delays_s = iter(_RETRY_DELAYS_S)
                            yield new_bytes
                        offset += len(chunk)
                        if received_count == size:
                            break
                    return
            cause = f"HTTP status {response.status_code}"
            if response.status_code in (401, 403) and "Authorization" in headers:
                cause += "; HF_TOKEN may be invalid"
            is_transient = response.status_code in _RETRIED_STATUS_CODES
            if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
                retry_after_s = min(int(retry_after), _MAX_RETRY_AFTER_S)
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, ImportError) as error:
            # The last three are raised for invalid certificate and proxy settings.
            cause = str(error) or type(error).__name__
            is_transient = isinstance(error, httpx2.NetworkError | httpx2.TimeoutException | httpx2.RemoteProtocolError)
        delay_s = next(retry_delays_s, None)
        if not is_transient or delay_s is None:
            raise DownloadError(f"Could not download {_redact_url(url)} ({cause}).")
        log_message(f"Retrying the download of {_redact_url(url)} ({cause}).")
        time.sleep(max(delay_s, retry_after_s))
