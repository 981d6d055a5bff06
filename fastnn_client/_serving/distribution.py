"""Fetches the tritonserver that NVIDIA ships inside its PyTriton wheel."""

import hashlib
import platform
import shutil
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from fastnn_client._errors import FastNNError
from fastnn_client._export.cache import announce, cached, pip
from fastnn_client._serving.interpreters import VERSIONS

_VERSION = "0.7.0"  # holds Triton 2.51
_SHA256 = {
    "x86_64": "21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df",
    "aarch64": "f99e07ee56fe065337453956afba17d2673e02ec6a632c3de26ce6e7b32a0898",
}
_GLIBC = (2, 35)
_SERVER = "pytriton/tritonserver"


@dataclass(frozen=True)
class Distribution:
    """The unpacked server. Its binaries find their libraries by a relative path."""

    root: Path

    @property
    def executable(self) -> Path:
        return self.root / _SERVER / "bin/tritonserver"

    @property
    def caches(self) -> Path:
        return self.root / _SERVER / "caches"

    def python_backend(self, version: str) -> Path:
        return self.root / _SERVER / "python_backend_stubs" / version


def check_platform() -> None:
    library, version = platform.libc_ver()
    glibc = tuple(map(int, version.split(".")[:2])) if library == "glibc" else ()
    if sys.platform != "linux" or platform.machine() not in _SHA256 or glibc < _GLIBC:
        here = " ".join(filter(None, [platform.system(), platform.machine(), library, version]))
        raise FastNNError(
            "the local Triton needs Linux on x86_64 or aarch64 with glibc 2.35 or newer, and this "
            f"is {here}. Run NVIDIA's container or another server, and give its address with --url."
        )


def fetch_distribution() -> Distribution:
    return Distribution(cached(f"triton/{_VERSION}-{platform.machine()}", _download))


def _download(folder: Path) -> None:
    announce(f"Fetching Triton (nvidia-pytriton {_VERSION}, 55 MB), once")
    with tempfile.TemporaryDirectory(dir=folder) as downloads:
        pip(
            sys.executable,
            "download",
            f"nvidia-pytriton=={_VERSION}",
            "--no-deps",
            f"--dest={downloads}",
        )
        _unpack(next(Path(downloads).glob("*.whl")), folder)


def _unpack(wheel: Path, folder: Path) -> None:
    found, pinned = hashlib.sha256(wheel.read_bytes()).hexdigest(), _SHA256[platform.machine()]
    if found != pinned:
        raise FastNNError(f"{wheel.name} has SHA-256 {found}, not {pinned}, so it was not used")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    distribution = Distribution(folder)
    distribution.executable.chmod(0o755)
    for version in VERSIONS:
        backend = distribution.python_backend(version)
        shutil.copytree(folder / _SERVER / "backends/python", backend, dirs_exist_ok=True)
        (backend / "triton_python_backend_stub").chmod(0o755)
