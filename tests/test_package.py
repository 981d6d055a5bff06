"""The wheel and the sdist, built from a copy of the tracked files and used outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGED = {
    "fastnn_client": "",
    "processors": "processors/",
    "model_repository": "model_repository/",
}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in PACKAGED:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "All", cwd=folder)
    run(sys.executable, "-m", "build", cwd=folder)  # builds the wheel from the sdist
    return folder


def test_the_wheel_holds_every_file_and_only_fastnn_client(source):
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name: archive.read(name) for name in archive.namelist() if "dist-info" not in name}
    assert held == {
        f"fastnn_client/{prefix}{file.relative_to(source / name)}": file.read_bytes()
        for name, prefix in PACKAGED.items()
        for file in (source / name).rglob("*")
        if file.is_file()
    }


@pytest.mark.full
@pytest.mark.parametrize("form", ["dist/*.whl", "dist/*.tar.gz", "git"])
def test_each_form_runs_the_main_job(source, form, tmp_path):
    venv.create(tmp_path / "env", with_pip=False)
    python = tmp_path / "env/bin/python"
    wanted = f"git+file://{source}" if form == "git" else next(source.glob(form))
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wanted)
    # The dependencies are borrowed. The checkout is not, as its own .pth file is not read.
    variables = {"PYTHONPATH": site.getsitepackages()[0]}
    where = "import fastnn_client; print(fastnn_client.__file__)"
    options = {"cwd": tmp_path, "env": {**os.environ, **variables}}
    assert run(python, "-c", where, **options).startswith(str(tmp_path))
    sample = ROOT / "examples/data/questions.json"
    command = [python.with_name("fastnn"), "eval", sample, "--model", "distilbert-squad", "--json"]
    assert json.loads(run(*command, **options))["metrics"]["f1"] > 90
