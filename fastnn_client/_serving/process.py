"""One run of tritonserver, from its launch and its first check to its end."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from fastnn_client._errors import FastNNError
from fastnn_client._export.cache import announce

RUNTIME = Path(__file__).with_name("runtime")
PROBE = "fastnn-probe"
_VALUES = [1, -2, 300, 40_000]
_ANNOUNCE_AFTER_SECONDS = 4
_LOAD_FAILURE = re.compile(
    r"failed to load '(.+?)' version \d+: (.*?)(?=^[IWE]\d{4} |\Z)", re.M | re.S
)
_ERROR = re.compile(r"^(?:E\d{4} [^\]]*\] |error: )(.*)", re.M)


class PortTaken(FastNNError):
    """The server could not listen on a port."""


class ModelFailed(FastNNError):
    """A model could not be loaded."""

    model = ""


class ServerProcess:
    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], folder: Path, log: Path
    ) -> None:
        self._log = log
        self._owner = os.getpid()
        prefix = f"triton_fastnn_{secrets.token_hex(6)}_"
        guardian = [sys.executable, "-I", "-S", str(RUNTIME / "guardian.py")]
        with log.open("wb") as output:
            self._guardian = subprocess.Popen(
                [
                    *guardian,
                    *(str(self._owner), str(folder), prefix),
                    *command,
                    f"--backend-config=python,shm-region-prefix-name={prefix}",
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=output,
                env=variables,
                start_new_session=True,  # Ctrl-C goes to the owner alone, which then stops us
            )
        assert self._guardian.stdout is not None
        with self._guardian.stdout as pipe:
            self.pid = int(pipe.readline() or 0)

    def wait_until_listening(
        self, last_service: str, timeout: float, models: Sequence[str]
    ) -> None:
        """Wait on the log, which works whatever TLS or access rules the ports have."""
        started, announced = time.monotonic(), False
        while True:
            ended = self._guardian.poll() is not None
            log = self._log.read_text(encoding="utf-8", errors="replace")
            self._raise_if_failed(log, ended)
            if f"Started {last_service}" in log:
                return
            waited = time.monotonic() - started
            if waited > timeout:
                raise FastNNError(
                    f"Triton did not start within {timeout:g} s. Its log ends: {log[-600:]}"
                )
            if waited > _ANNOUNCE_AFTER_SECONDS and not announced:
                announce(f"Triton is loading {', '.join(models) or 'its backend'}")
                announced = True
            time.sleep(0.02)

    def _raise_if_failed(self, log: str, ended: bool) -> None:
        if failure := _LOAD_FAILURE.search(log):
            name, reason = failure.groups()
            error = ModelFailed(f"Triton could not load the model '{name}': {_plain(reason)}")
            error.model = name
            raise error
        # Without this check, a backend that cannot load a library hangs the server.
        if library := re.search(r".*error while loading shared libraries.*", log):
            raise FastNNError(f"Triton cannot run here: {library[0]}")
        if re.search(r"failed to start (GRPC|HTTP|Metrics) service", log):
            raise PortTaken(f"Triton could not listen: {_errors(log)}")
        if ended or "error: creating server" in log:
            raise FastNNError(f"Triton did not start: {_errors(log)}")

    def stop(self, *, gracefully: bool = True) -> None:
        if os.getpid() == self._owner:  # a forked child leaves its parent's server alone
            self._guardian.send_signal(signal.SIGTERM if gracefully else signal.SIGINT)
            self._guardian.wait()


def _plain(logged: str) -> str:
    return logged.strip().strip('"').replace("\\n", "\n").replace('\\"', '"').strip()


def _errors(log: str) -> str:
    errors = [_plain(e) for e in _ERROR.findall(log) if not re.search("CUDA|NVML|DCGM", e)]
    return "; ".join(errors) or log[:300] + " ... " + log[-300:]


def add_probe(repository: Path) -> None:
    shutil.copytree(RUNTIME / "probe", repository / PROBE)


def check_round_trip(port: int, repository: Path, server_args: Sequence[str]) -> None:
    """Under the wrong numpy, Triton reports success and corrupts values. Removes the probe."""
    headers = dict(
        re.findall(r"--http-restricted-api[=\0][^:]+:([^=]+)=([^\0]*)", "\0".join(server_args))
    )
    request = {"inputs": [{"name": "IN", "datatype": "INT32", "shape": [4], "data": _VALUES}]}
    reply = _post(port, f"/v2/models/{PROBE}/infer", request, headers)
    if [output.get("data") for output in reply.get("outputs", [])] != [[2 * v for v in _VALUES]]:
        raise FastNNError(
            f"the local Triton failed its check: doubling {_VALUES} gave {reply}. "
            "That happens when its Python imports numpy 2; see docs/serving.md."
        )
    _post(port, f"/v2/repository/models/{PROBE}/unload", {}, headers)
    shutil.rmtree(repository / PROBE)


def _post(port: int, path: str, body: object, headers: dict[str, str]) -> Any:
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", path, json.dumps(body), headers)
            return json.loads(connection.getresponse().read() or "{}")
    except (OSError, HTTPException, ValueError) as error:
        raise FastNNError(f"the local Triton started but does not answer: {error}") from error
