"""One run of tritonserver, from its launch to its end."""

import os
import re
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from fastnn_client._errors import FastNNError
from fastnn_client._export.cache_folder import announce

RUNTIME = Path(__file__).with_name("runtime")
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
