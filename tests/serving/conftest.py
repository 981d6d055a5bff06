import os
from pathlib import Path

import pytest

from fastnn_client import LocalTriton


@pytest.fixture(scope="session")
def usual_cache():
    with LocalTriton(models=[]):
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return Path(os.environ.get("FASTNN_CACHE") or Path(base, "fastnn"))


@pytest.fixture
def cache(usual_cache, tmp_path, monkeypatch):
    """A cache of its own, which borrows the server and its packages from the usual one."""
    (folder := tmp_path / "cache").mkdir()
    for name in ("triton", "packages"):
        (folder / name).symlink_to(usual_cache / name)
    monkeypatch.setenv("FASTNN_CACHE", str(folder))
    return folder
