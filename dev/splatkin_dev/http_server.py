"""An HTTP server on loopback that sends a fixed sequence of responses and records the requests."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace


@dataclass(frozen=True)
class Response:
    status_code: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    sent_byte_count: int | None = None
    """The server closes the connection after this many bytes of `body`."""


@contextmanager
def serve_responses(*responses):
    """Yield a server with a `url` and a list of `requests`. After the last of `responses`, it repeats that one."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            response = responses[min(len(requests), len(responses) - 1)]
            requests.append(SimpleNamespace(path=self.path, headers=self.headers))
            self.send_response(response.status_code)
            for name, value in (response.headers | {"Content-Length": len(response.body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.body[: response.sent_byte_count])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            server.shutdown()
