"""Serve one page on the loopback interface, because a sandboxed browser cannot read a temporary file."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from splatkin.errors import SplatkinError

_SHUTDOWN_POLL_INTERVAL_S = 0.05


class _Server(ThreadingHTTPServer):
    allow_reuse_address = os.name != "nt"  # On Windows, SO_REUSEADDR allows binding to a port that is in use.


@contextmanager
def serve_page(page: bytes, port: int = 0) -> Iterator[str]:
    """Serve `page` on `port`, or on any free port if it is 0, and yield the URL.

    The URL's path is a random token, so other local users and other websites cannot read the page.
    """
    path = f"/{secrets.token_urlsafe(12)}"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path != path:
                return self.send_error(HTTPStatus.NOT_FOUND)
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            with suppress(ConnectionError):  # The tab was closed.
                self.wfile.write(page)

        def log_message(self, *_: object) -> None:
            pass

    try:
        server = _Server(("127.0.0.1", port), Handler)
    except (OSError, OverflowError) as error:
        raise SplatkinError(f"Cannot listen on port {port}: {error}. Choose another port, or omit --port.") from error
    with server:
        Thread(target=server.serve_forever, args=(_SHUTDOWN_POLL_INTERVAL_S,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{path}"
        finally:
            server.shutdown()
