"""A round trip at start: under the wrong numpy, Triton reports success and corrupts values."""

import json
import re
import shutil
from collections.abc import Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from fastnn_client._errors import FastNNError
from fastnn_client._serving.process import RUNTIME

PROBE = "fastnn-probe"
_VALUES = [1, -2, 300, 40_000]


def add_probe(repository: Path) -> None:
    shutil.copytree(RUNTIME / "probe", repository / PROBE)


def check_round_trip(port: int, repository: Path, server_args: Sequence[str]) -> None:
    """Check values through the probe model, then remove it from the server's sight."""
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
