"""A TCP proxy on loopback that fails as load balancers do.

`python -m benchmarks.relay URL` prints the URL to use, and silences its connections for each line
of its input.
"""

import contextlib
import socket
import sys
import threading


class Relay:
    def __init__(self, url: str) -> None:
        scheme, address = url.split("://")
        self._upstream = "127.0.0.1", int(address.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_down, self.connections = False, 0
        self._open: set[socket.socket] = set()
        self._silent: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self) -> None:
        """Drop all that the open connections carry, and tell neither end. New ones work."""
        self._silent |= self._open

    def go_down(self) -> None:
        """Cut the open connections, and new ones for as long as `is_down`."""
        self.is_down = True
        for end in self._open.copy():
            _cut(end)

    def lead_to(self, url: str) -> None:
        """Cut the open connections, and take new ones to another server."""
        self._upstream = "127.0.0.1", int(url.rpartition(":")[2])
        for end in self._open.copy():
            _cut(end)

    def close(self) -> None:
        self.go_down()
        _cut(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with near, contextlib.suppress(OSError), socket.create_connection(self._upstream) as far:
            self._open |= {near, far}
            if not self.is_down:
                back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
                back.start()
                self._pump(near, far)
                _cut(far)
                back.join()
            self._open -= {near, far}
            self._silent -= {near, far}

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                if source not in self._silent:
                    sink.sendall(data)
        if source not in self._silent:
            _cut(sink)


def _cut(end: socket.socket) -> None:
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    relay = Relay(sys.argv[1])
    print(relay.url, flush=True)
    for _ in sys.stdin:
        relay.silence()
