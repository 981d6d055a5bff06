import os
import platform
import subprocess
import sys
import threading
import time
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from serving.reference_client import infer

from fastnn_client import FastNNError, LocalTriton, export_model
from fastnn_client._export.cache_folder import cache_folder, cached
from fastnn_client._serving import interpreters
from fastnn_client._serving.distribution import unpack
from fastnn_client._serving.installer import pip


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_cache_follows_the_environment(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == cache
    monkeypatch.delenv("FASTNN_CACHE")
    assert cache_folder() == tmp_path / "xdg/fastnn"


def test_starts_at_once_build_once(cache):
    builds, barrier = [], threading.Barrier(4)

    def build(folder):
        builds.append(folder)
        time.sleep(0.2)
        (folder / "file").write_text("whole")

    def start(_):
        barrier.wait()
        return (cached("thing", build) / "file").read_text()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(start, range(4))) == ["whole"] * 4
    assert len(builds) == 1


def test_a_build_that_was_killed_is_never_used(cache):
    code = (
        "import os; from fastnn_client._export.cache_folder import cached\n"
        "cached('thing', lambda folder: ((folder / 'half').touch(), os._exit(9)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 9
    folder = cached("thing", lambda folder: (folder / "whole").touch())
    assert [file.name for file in folder.glob("[!.]*")] == ["whole"]


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda file: file.write_text("cut"), lambda file: file.chmod(0o644)]
)
def test_a_damaged_cache_is_mended_or_named(cache, damage):
    def build(folder):
        (folder / "program").write_text("whole")
        (folder / "program").chmod(0o755)

    def offline(folder):
        raise FastNNError("no network")

    damage(file := cached("thing", build) / "program")
    with pytest.raises(FastNNError, match="cache is damaged, as .*/thing/program .*no network"):
        cached("thing", offline)
    cached("thing", build)
    assert cached("thing", offline) == file.parent
    assert file.read_text() == "whole" and os.access(file, os.X_OK)


def test_a_wheel_with_another_hash_is_not_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "other.whl", "w") as wheel:
        wheel.writestr("file", "text")
    with pytest.raises(FastNNError, match="SHA-256"):
        unpack(tmp_path / "other.whl", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_pip_runs_for_a_python_without_it(tmp_path):
    venv.create(tmp_path / "bare", with_pip=False, symlinks=True)
    wheel = tmp_path / "sample-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(
            "sample-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1"
        )
        archive.writestr("sample-1.dist-info/WHEEL", "Wheel-Version: 1.0")
    python = str(tmp_path / "bare/bin/python")
    pip(python, "download", str(wheel), "--no-index", f"--dest={tmp_path / 'out'}")
    assert (tmp_path / "out" / wheel.name).exists()
    with pytest.raises(FastNNError, match="No matching distribution"):
        pip(python, "download", "absent", "--no-index", f"--dest={tmp_path / 'out'}")


def test_an_old_glibc_says_what_to_do(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.31"))
    with pytest.raises(FastNNError, match="glibc 2.35 or newer.*glibc 2.31.*--url"):
        LocalTriton().start()


def test_a_python_that_does_not_fit_says_what_to_do(monkeypatch):
    with pytest.raises(FastNNError, match="not a working Python.*--url"):
        LocalTriton(python="/no/such/python").start()
    monkeypatch.delenv("FASTNN_PYTHON", raising=False)
    monkeypatch.setattr(interpreters, "VERSIONS", ())
    with pytest.raises(FastNNError, match="needs Python 3.10 to 3.12.*FASTNN_PYTHON.*--url"):
        LocalTriton().start()


@pytest.mark.full
def test_another_python_gets_only_the_packages_that_its_models_need(cache, tmp_path, monkeypatch):
    ours = "{}.{}".format(*sys.version_info)
    monkeypatch.delenv("FASTNN_PYTHON", raising=False)
    monkeypatch.setattr(interpreters, "VERSIONS", tuple(set(interpreters.VERSIONS) - {ours}))
    try:
        interpreters.find_interpreter(None)
    except FastNNError:
        pytest.skip("no second Python from 3.10 to 3.12 is installed")
    model, rows = torch.nn.Linear(4, 2), torch.arange(12.0).view(3, 4)
    export_model(model, tmp_path / "models", example=rows)
    with LocalTriton(tmp_path / "models") as server:
        served = infer(server, "linear", {"input": rows})["output"]
    np.testing.assert_allclose(served, model(rows).detach(), atol=1e-5)
    installed = {folder.name.partition("-")[0] for folder in cache.glob("packages/*/[!.]*")}
    assert installed == {"numpy", "onnxruntime"}
