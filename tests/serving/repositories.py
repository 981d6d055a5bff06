"""Reads and makes model repositories as a user would, and runs `fastnn serve`."""

import gzip
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import SkipTest

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

import fastnn_client

BUNDLED = Path(fastnn_client.__file__).with_name("model_repository")
# Or Triton starts each model twice, the first time to ask about its config.
QUICKLY = {"server_args": ["--disable-auto-complete-config"]}
SAMPLES = Path(__file__).parents[1] / "export"


def config_of(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())


def parameters_of(folder):
    return {key: value.string_value for key, value in config_of(folder).parameters.items()}


def record_of(folder, version=1):
    return json.loads(parameters_of(folder)[f"fastnn_version_{version}"])


def edit_config(folder, pattern, replacement):
    config = folder / "config.pbtxt"
    text, count = re.subn(pattern, replacement, config.read_text())
    assert count
    config.write_text(text)


def copy_bundled(name, folder, checkpoint=None):
    shutil.copytree(BUNDLED / name, folder)
    if checkpoint:
        before = r'("fastnn_checkpoint" value . string_value: ")'
        edit_config(folder, before + '[^"]*', rf"\g<1>{checkpoint}")
    return folder


def copy_sample(format, folder):
    """Copy what an earlier release exported. Returns the checkpoint that it was made from."""
    sample = SAMPLES / f"format_{format}"
    shutil.copytree(sample / "sentiment", folder)
    packed, config = folder / "1/model.onnx.gz", folder / "config.pbtxt"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    config.write_text(config.read_text().replace("CHECKPOINT", str(sample / "checkpoint")))
    return sample / "checkpoint"


def another_python(*minors):
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for minor in set(minors) - {sys.version_info.minor}:
        name = f"python3.{minor}"
        for found in (*pyenv.glob(f"versions/*/bin/{name}"), shutil.which(name)):
            if found and not subprocess.run([found, "-V"], check=False).returncode:
                return found
    raise SkipTest("no such Python is installed")


def start_serving(*arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "fastnn_client", "serve", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
        **options,
    )


@contextmanager
def serving(*arguments, **options):
    """Run `fastnn serve`. Yields what it printed, by the names that `LocalTriton` has."""
    with start_serving(*arguments, **options) as process:
        try:
            lines = [process.stdout.readline().split(maxsplit=1) for _ in range(4)]
            assert all(lines), process.stderr.read()
            printed = {name: value.strip() for name, value in lines}
            yield SimpleNamespace(
                process=process,
                http_url=printed["HTTP"],
                grpc_url=printed["gRPC"],
                log_path=Path(printed["Log"]),
            )
        finally:
            process.terminate()
