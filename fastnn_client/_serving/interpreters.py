"""Finds a Python that Triton's Python backend can embed."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fastnn_client._errors import FastNNError

# The backend corrupts tensors under numpy 2, and numpy 1 ends at Python 3.12.
VERSIONS = ("3.12", "3.11", "3.10")
ELSEWHERE = "Or use a server that runs elsewhere, such as NVIDIA's container, with --url."

_DESCRIBE = """
import json, os, site, sys, sysconfig
name = "libpython%d.%d.so.1.0" % sys.version_info[:2]
lib = sysconfig.get_config_var("LIBDIR") or ""
folders = [os.path.join(sys.base_prefix, "lib"), lib,
           os.path.join(lib, sysconfig.get_config_var("MULTIARCH") or "")]
found = [os.path.join(f, name) for f in folders if os.path.isfile(os.path.join(f, name))]
sites = site.getsitepackages() + [site.getusersitepackages()]
print(json.dumps({
    "version": "%d.%d" % sys.version_info[:2],
    "base": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
    "library": found[0] if found else "",
    "sites": [path for path in sys.path if path in sites],
}))
"""


@dataclass(frozen=True)
class Interpreter:
    """A Python for the server, and the folders whose packages its models may import."""

    executable: str
    version: str
    base: str
    library: str
    sites: tuple[str, ...]
    shares_our_packages: bool


def find_interpreter(named: str | os.PathLike[str] | None) -> Interpreter:
    """Return the named Python, else this one, else an older one that is installed."""
    named = named or os.environ.get("FASTNN_PYTHON")
    if named:
        try:
            return _describe(os.fspath(named), named=True)
        except FastNNError as error:
            raise FastNNError(f"the local Triton cannot run: {error}. {ELSEWHERE}") from None
    reasons = []
    for executable in _candidates():
        try:
            return _describe(executable, named=False)
        except FastNNError as error:
            reasons.append(str(error))
    raise FastNNError(
        f"the local Triton cannot run: {reasons[0]}, and no other Python was found that fits. "
        f"Install Python 3.12 and name it in FASTNN_PYTHON. {ELSEWHERE}"
    )


def _our_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _candidates() -> Iterator[str]:
    yield sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv") / "versions"
    uv = Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or Path.home() / ".local/share/uv/python")
    # Our own version first, as it can import the packages that are already installed.
    for version in sorted(VERSIONS, key=lambda version: version != _our_version()):
        name = f"python{version}"
        for folder in (*os.get_exec_path(), *pyenv.glob("*/bin"), *uv.glob("*/bin")):
            if found := shutil.which(name, path=str(folder)):
                yield found


@cache
def _ask(executable: str) -> str:
    try:
        return subprocess.run(
            [executable, "-E", "-c", _DESCRIBE],
            capture_output=True,
            check=True,
            text=True,
            timeout=60,
            cwd="/",
        ).stdout.splitlines()[-1]
    except (OSError, IndexError, subprocess.SubprocessError):
        raise FastNNError(f"{executable} is not a working Python 3") from None


def _describe(executable: str, *, named: bool) -> Interpreter:
    executable = str(Path(shutil.which(executable) or executable).absolute())
    facts = json.loads(_ask(executable))
    version = facts["version"]
    if version not in VERSIONS:
        raise FastNNError(f"it needs Python 3.10 to 3.12, but {executable} is {version}")
    if not facts["library"]:
        raise FastNNError(
            f"{executable} has no shared libpython{version} "
            f"(on Debian and Ubuntu, the package libpython{version})"
        )
    sites = facts["sites"] if named else []
    shares = version == _our_version()
    if shares:
        sites = [*sites, *json.loads(_ask(sys.executable))["sites"]]
    return Interpreter(
        executable, version, facts["base"], facts["library"], tuple(dict.fromkeys(sites)), shares
    )
