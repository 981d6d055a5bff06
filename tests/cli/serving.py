"""A model behind `fastnn serve`, for what only the commands can serve."""

import signal
import subprocess
import sys
from contextlib import contextmanager

from fastnn_client import FastNNClient


@contextmanager
def client_of(model, protocol="gRPC"):
    """A client of whatever `--model` takes: a bundled name, a Hub id or a checkpoint's folder."""
    command = [sys.executable, "-m", "fastnn_client", "serve", "--model", str(model)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            urls = (line.split()[1] for line in process.stdout if line.startswith(protocol))
            url = next(urls, None)
            assert url, "fastnn serve ended: see its stderr"
            with FastNNClient(url) as anonymous:
                (name,) = {m["name"] for m in anonymous.server.models() if m["state"] == "READY"}
            with FastNNClient(url, name) as client:
                yield client
        finally:
            process.send_signal(signal.SIGTERM)
