"""NVIDIA's Triton as a child process."""

import os
import shutil
import socket
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from fastnn_client._errors import FastNNError, InputError
from fastnn_client._export.cache import cache_folder
from fastnn_client._serving.devices import STAND_INS, Device
from fastnn_client._serving.distribution import check_platform, fetch_distribution
from fastnn_client._serving.environment import build_environment
from fastnn_client._serving.interpreters import find_interpreter
from fastnn_client._serving.process import (
    PROBE,
    RUNTIME,
    ModelFailed,
    PortTaken,
    ServerProcess,
    add_probe,
    check_round_trip,
)
from fastnn_client._serving.repository import BUNDLED, Model, lay_out, select_models

# Without it, Triton imports each model a second time to ask about its config.
COMPLETE_CONFIGS = "--disable-auto-complete-config"
_HOST = "127.0.0.1"
_SERVICES = ("http", "grpc", "metrics")
_OUR_FLAGS = {
    *(f"--{service}-{part}" for service in _SERVICES for part in ("port", "address")),
    *("--allow-http", "--allow-metrics", "--log-file", "--log-info", "--model-control-mode"),
}


class LocalTriton:
    """A real Triton on this machine, with no Docker. Use it as a context manager.

    The server is fetched into the cache on first use. It listens on loopback only, and ends when
    this process does, however that happens.

    Args:
        repository: A model repository. Left out, the bundled one.
        models: The models to load at start; `client.server.load` loads others later. Left out,
            every model of your repository, or `simple` and `distilbert-squad` of the bundled one.
        http_port: The HTTP port. Left out, a free one.
        grpc_port: The gRPC port. Left out, a free one.
        metrics_port: The port of Prometheus metrics. Left out, a free one.
        python: The Python (3.10 to 3.12) that runs the models. Left out, `$FASTNN_PYTHON`, else
            this one, else an older one that is installed.
        device: `cpu`, `cuda:N`, or `auto` for the first GPU if torch sees one.
        allow_image_urls: Let models that have the parameter `allow_image_urls` fetch URLs.
        server_args: More flags for `tritonserver`.
        timeout: The most seconds to wait for the models to load.

    Examples:
        >>> from fastnn_client import FastNNClient, LocalTriton
        >>> with LocalTriton(models=["simple"]) as server:
        ...     FastNNClient(server.http_url, "simple").server.is_ready("simple")
        True
    """

    def __init__(
        self,
        repository: str | os.PathLike[str] | None = None,
        *,
        models: Sequence[str] | None = None,
        http_port: int | None = None,
        grpc_port: int | None = None,
        metrics_port: int | None = None,
        python: str | os.PathLike[str] | None = None,
        device: str = "cpu",
        allow_image_urls: bool = False,
        server_args: Sequence[str] = (),
        timeout: float = 600,
    ) -> None:
        self._repository = (
            BUNDLED if repository is None else Path(repository).expanduser().resolve()
        )
        self._models = [models] if isinstance(models, str) else models
        self._server_args = [server_args] if isinstance(server_args, str) else list(server_args)
        if ours := _OUR_FLAGS.intersection(arg.partition("=")[0] for arg in self._server_args):
            raise InputError(f"server_args cannot hold {min(ours)}, which LocalTriton sets itself")
        self._ports = dict(zip(_SERVICES, (http_port, grpc_port, metrics_port), strict=True))
        self._python = python
        self._device = Device.find(device)
        self._allow_image_urls = allow_image_urls
        self._timeout = timeout
        self._process: ServerProcess | None = None
        # Triton passes paths through a shell unquoted, so it sees only links in this folder.
        self._folder = Path(tempfile.mkdtemp(prefix="fastnn-triton-"))
        self._running = ExitStack()
        weakref.finalize(self, _clean_up, os.getpid(), self._running, self._folder)

    @property
    def http_url(self) -> str:
        """The address for HTTP clients."""
        return f"http://{_HOST}:{self._port('http')}"

    @property
    def grpc_url(self) -> str:
        """The address for gRPC clients."""
        return f"grpc://{_HOST}:{self._port('grpc')}"

    @property
    def metrics_url(self) -> str:
        """The address of the server's Prometheus metrics."""
        return f"http://{_HOST}:{self._port('metrics')}/metrics"

    @property
    def pid(self) -> int:
        """The process id of `tritonserver`."""
        if self._process is None:
            raise FastNNError("the local Triton is not running: call start() first")
        return self._process.pid

    @property
    def log_path(self) -> Path:
        """The log of the latest start. It is removed with this object."""
        return self._folder / "triton.log"

    def start(self) -> "LocalTriton":
        """Start the server and wait for its models. Starting again restarts it on the same ports.

        Raises:
            FastNNError: The server cannot run here, or a model failed to load.
        """
        self.stop()
        check_platform()
        models = select_models(self._repository, self._models)
        python = find_interpreter(self._python)
        triton = fetch_distribution()
        run = self._folder / "run"
        shutil.rmtree(run, ignore_errors=True)
        view, device = run / "models", self._device
        lay_out(view, self._repository, models, device, self._allow_image_urls, self._running)
        imports = {name for model in models for name in Model(view / model.folder.name).imports}
        variables = build_environment(run / "python", python, imports)
        for model in models:
            model.warn_of_old_format()
            model.fetch_weights()
        add_probe(run / "probe")
        _lay_out_backends(run / "backends", triton.python_backend(python.version))
        names = [model.folder.name for model in models]
        command = [
            str(triton.executable),
            f"--model-repository={view}",
            f"--model-repository={run / 'probe'}",
            f"--backend-directory={run / 'backends'}",
            f"--cache-directory={triton.caches}",
            "--model-control-mode=explicit",
            "--strict-readiness=false",  # or the server is not ready while the probe unloads
            "--allow-gpu-metrics=false",
            "--pinned-memory-pool-byte-size=0",
            *([COMPLETE_CONFIGS] if self._repository == BUNDLED else []),
            *(f"--load-model={name}" for name in (*names, PROBE)),
            *self._server_args,
        ]
        try:
            self._launch(command, variables, names)
            check_round_trip(self._port("http"), run / "probe", self._server_args)
        except BaseException as error:
            self._abandon()
            if _may_come_from_cache(error, view):
                error.args = (f"{error}\nIf the cache is damaged, delete {cache_folder()}",)
            raise
        return self

    def stop(self) -> None:
        """Stop the server and its models. Models that define `finalize` get five seconds."""
        self._running.close()
        self._process = None

    def __enter__(self) -> "LocalTriton":
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _port(self, service: str) -> int:
        if not (port := self._ports[service]):
            raise FastNNError("the local Triton has no address yet: call start() first")
        return port

    def _launch(self, command: list[str], variables: dict[str, str], names: list[str]) -> None:
        for attempts_left in (2, 1, 0):
            ports = _claim_ports(self._ports)
            flags = [f"--{service}-port={port}" for service, port in ports.items()]
            flags += [f"--{service}-address={_HOST}" for service in ports]
            process = ServerProcess([*command, *flags], variables, self._folder, self.log_path)
            self._process = process
            self._running.callback(_stop, process, self._repository)
            try:
                process.wait_until_listening("Metrics Service", self._timeout, names)
            except PortTaken:  # another program took a free port while the models loaded
                process.stop(gracefully=False)
                if not attempts_left or all(self._ports.values()):
                    raise
            else:
                self._ports = dict(ports)
                return

    def _abandon(self) -> None:
        if self._process is not None:
            self._process.stop(gracefully=False)
        self.stop()


def serve_until_it_ends(server: LocalTriton) -> NoReturn:
    while Path(f"/proc/{server.pid}").exists():
        time.sleep(0.2)
    log = server.log_path.read_text(encoding="utf-8", errors="replace")
    raise FastNNError(f"Triton ended by itself. Its log ends: {log[-400:]}")


def _may_come_from_cache(error: BaseException, view: Path) -> bool:
    """A file that is damaged but has its old size shows only when it is used."""
    if not isinstance(error, ModelFailed):
        return isinstance(error, FastNNError) and not isinstance(error, PortTaken)
    cache = cache_folder().resolve()
    is_cached = (view / error.model / "1").resolve().is_relative_to(cache)
    return is_cached or error.model == PROBE or str(cache) in str(error)


def _lay_out_backends(folder: Path, python_backend: Path) -> None:
    folder.mkdir()
    (folder / "python").symlink_to(python_backend)
    for name in STAND_INS:
        shutil.copytree(RUNTIME, folder / name, ignore=shutil.ignore_patterns("probe", "__*"))
        (folder / name / f"{name}_backend.py").rename(folder / name / "model.py")


def _claim_ports(wanted: dict[str, int | None]) -> dict[str, int]:
    """Check the ports asked for and pick free ones for the rest, before any model is loaded."""
    ports = {}
    with ExitStack() as held:
        for service, port in sorted(wanted.items(), key=lambda item: not item[1]):
            listener = held.enter_context(socket.socket())
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                listener.bind((_HOST, port or 0))
                listener.listen()
            except (OSError, OverflowError) as error:
                raise PortTaken(
                    f"the {service} port {port} cannot be used ({error}): choose another, or leave "
                    "it out to get a free one"
                ) from None
            ports[service] = listener.getsockname()[1]
    return ports


def _stop(process: ServerProcess, repository: Path) -> None:
    # Triton sleeps for a second as it unloads a model, which only `finalize` is worth.
    code = (file.read_bytes() for file in repository.glob("*/*/*.py") if file.is_file())
    process.stop(gracefully=repository != BUNDLED and any(b"def finalize" in text for text in code))


def _clean_up(owner: int, running: ExitStack, folder: Path) -> None:
    if os.getpid() == owner:
        running.close()
        shutil.rmtree(folder, ignore_errors=True)
