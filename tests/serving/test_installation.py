"""What the local Triton fetches or exports into its cache, and the Python that runs its models."""

import os
import platform
import shutil
import sys
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from serving.reference_client import infer
from serving.repositories import another_python, copy_bundled, start_serving
from text.tiny_checkpoints import save_checkpoint

from fastnn_client import FastNNError, LocalTriton, export_model


@pytest.fixture
def index(cache, tmp_path, monkeypatch):
    """Pip finds only the empty wheels that the test adds."""
    (folder := tmp_path / "index").mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))

    def add(name, version):
        with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            info = f"{name}-{version}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{info}/RECORD", "")

    return add


def exported_on_first_use(repository, checkpoint):
    return copy_bundled("distilbert-squad", repository / "answerer", checkpoint).parent


def save_answerer(folder, seed=0):
    model = save_checkpoint(folder, "BertForQuestionAnswering", seed=seed, type_vocab_size=1)
    batch = {"input_ids": torch.tensor([[2, 9, 8, 3]]), "attention_mask": torch.ones(1, 4).long()}
    expected = model(**batch).start_logits.detach()

    def check(server):
        found = infer(server, "answerer", batch)["start_logits"]
        np.testing.assert_allclose(found, expected, atol=1e-4)

    return check


def test_the_cache_follows_the_environment(cache, index, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    with LocalTriton(models=[]):
        assert not (tmp_path / "xdg").exists()
    monkeypatch.delenv("FASTNN_CACHE")
    with pytest.raises(FastNNError, match="pip could not fetch"):
        LocalTriton(models=[]).start()
    assert (tmp_path / "xdg/fastnn/triton").is_dir()


def test_a_checkpoint_is_exported_once_and_again_when_it_changes(cache, tmp_path, capsys):
    checkpoint = tmp_path / "my checkpoint"
    repository, check = exported_on_first_use(tmp_path / "m", checkpoint), save_answerer(checkpoint)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(LocalTriton.start, [LocalTriton(repository) for _ in "ab"])
    assert capsys.readouterr().err.count("Exporting") == 1
    check(second)
    second.stop()
    (old,) = cache.glob("exports/**/model.onnx")

    check = save_answerer(checkpoint, seed=1)
    with second:
        check(second)
    assert old.exists()  # the first server still uses it
    first.stop()
    (new,) = set(cache.glob("exports/**/model.onnx")) - {old}
    new.write_text("cut short")
    with second:
        check(second)
    assert "cache is damaged" in capsys.readouterr().err and not old.exists()


def test_a_new_commit_on_the_hub_is_exported(cache, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (hub := tmp_path / "models--some--model").joinpath("refs").mkdir(parents=True)
    repository = exported_on_first_use(tmp_path / "m", "some/model")
    for seed, commit in enumerate(["a" * 40, "b" * 40]):
        check = save_answerer(hub / "snapshots" / commit, seed)
        (hub / "refs/main").write_text(commit)
        with LocalTriton(repository) as server:
            check(server)


def test_a_fetch_that_was_killed_is_never_used(cache, index):
    (cache / "triton").unlink()
    with start_serving("--model", "simple") as process:
        assert "Fetching Triton" in process.stderr.readline()
        process.kill()
    with pytest.raises(FastNNError, match="^pip could not fetch"):
        LocalTriton(models=[]).start()


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.chmod(0o644)])
def test_a_damaged_cache_that_cannot_be_mended_is_named(cache, usual_cache, index, damage):
    (cache / "triton").unlink()
    locks = shutil.ignore_patterns("*.lock")
    shutil.copytree(usual_cache / "triton", cache / "triton", False, locks, os.symlink)
    (program,) = cache.glob("triton/[!.]*/**/bin/tritonserver")
    shutil.copy(program, own := cache / "own")
    damage(own.replace(program))
    with pytest.raises(FastNNError, match="cache is damaged, as .*/tritonserver .*could not fetch"):
        LocalTriton(models=[]).start()


def test_a_wheel_with_another_hash_is_not_unpacked(cache, index, tmp_path, monkeypatch):
    (tmp_path / "glob.py").write_text("raise RuntimeError('pip ran a stray file')")
    monkeypatch.chdir(tmp_path)
    (cache / "triton").unlink()
    index("nvidia_pytriton", "0.7.0")
    with pytest.raises(FastNNError, match="SHA-256"):
        LocalTriton(models=[]).start()
    assert not list(cache.glob("triton/[!.]*"))


@pytest.mark.skipif(np.__version__ < "2", reason="needs numpy 2 to leak into the server")
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="this Python's packages are not shared")
def test_a_python_without_pip_gets_numpy_and_the_round_trip_catches_numpy_2(cache, index, tmp_path):
    venv.create(tmp_path / "bare", with_pip=False, symlinks=True)
    (cache / "packages").unlink()
    index("numpy", "1.26.4")  # being empty, it hides nothing
    with pytest.raises(FastNNError, match="failed its check"):
        LocalTriton(models=[], python=tmp_path / "bare/bin/python").start()


def test_an_old_glibc_says_what_to_do(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.31"))
    with pytest.raises(FastNNError, match="glibc 2.35 or newer.*glibc 2.31.*--url"):
        LocalTriton().start()


def test_a_python_that_does_not_fit_says_what_to_do():
    with pytest.raises(FastNNError, match="not a working Python.*--url"):
        LocalTriton(python="/no/such/python").start()
    with pytest.raises(FastNNError, match="needs Python 3.10 to 3.12, but.*--url"):
        LocalTriton(python=another_python(9, 13, 14)).start()


@pytest.mark.full
def test_another_python_gets_only_the_packages_that_its_models_need(cache, tmp_path):
    (cache / "packages").unlink()
    model, rows = torch.nn.Linear(4, 2), torch.arange(12.0).view(3, 4)
    export_model(model, tmp_path / "models", example=rows)
    with LocalTriton(tmp_path / "models", python=another_python(10, 11, 12)) as server:
        served = infer(server, "linear", {"input": rows})["output"]
    np.testing.assert_allclose(served, model(rows).detach(), atol=1e-5)
    installed = {folder.name.partition("-")[0] for folder in cache.glob("packages/*/[!.]*")}
    assert installed == {"numpy", "onnxruntime"}
