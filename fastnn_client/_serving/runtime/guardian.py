"""Runs the server, and ends it with everything it started when told to or when its owner dies.

Usage: guardian.py OWNER_PID FOLDER SHARED_MEMORY_PREFIX COMMAND... Prints the server's pid.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

_GRACE_SECONDS = 5
_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _has_models(pid: int) -> bool:
    """Each loaded model is a child process. Without any, the server has nothing to finish."""
    try:
        tasks = Path(f"/proc/{pid}/task").iterdir()
        return any((task / "children").read_text() for task in tasks)
    except OSError:
        return True


def main(owner: int, folder: str, prefix: str, command: list[str]) -> None:
    stops: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: stops.append(number))
    server = subprocess.Popen(
        command,
        stdout=sys.stderr,
        start_new_session=True,
        preexec_fn=_die_with_parent,  # noqa: PLW1509 - this process has one thread
    )
    try:
        print(server.pid, flush=True)
        while server.poll() is None and os.getppid() == owner and not stops:
            time.sleep(0.05)
        server.terminate()
        server.send_signal(signal.SIGCONT)
        # The owner sends SIGINT when no model has anything to finish.
        deadline = time.monotonic() + (0 if signal.SIGINT in stops else _GRACE_SECONDS)
        while server.poll() is None and _has_models(server.pid) and time.monotonic() < deadline:
            time.sleep(0.02)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        for region in Path("/dev/shm").glob(f"{prefix}*"):
            region.unlink(missing_ok=True)
        if os.getppid() != owner:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:])
