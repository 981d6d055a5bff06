"""A web server on loopback that serves one picture, well and badly."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def picture_server(picture):
    """Yield its URL and the list of paths that were requested."""
    requested = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            ftp = f"ftp://127.0.0.1:{self.server.server_port}/"
            location = {"/moved": "/picture", "/moved-to-ftp": ftp}.get(self.path)
            self.send_response(302 if location else 404 if self.path == "/absent" else 200)
            if location:
                self.send_header("Location", location)
            self.end_headers()
            with suppress(OSError):
                if self.path == "/picture":
                    self.wfile.write(picture)
                for _ in range(1000 if self.path == "/huge" else 0):
                    self.wfile.write(bytes(65536))
                for _ in range(100 if self.path == "/drip" else 0):
                    self.wfile.write(b"x")
                    time.sleep(0.1)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requested
        finally:
            server.shutdown()
