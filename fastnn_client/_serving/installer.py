"""Runs pip, so that the user's index, proxy and certificate settings apply."""

import os
import shutil
import subprocess
import sys

from fastnn_client._errors import FastNNError

# Environments made by uv, or with --without-pip, have no pip. Their Python still bundles its wheel.
_NO_PIP = 86
_PIP = f"""
import sys
sys.path = [path for path in sys.path if path]
import glob, importlib.util, os, runpy, sysconfig
if not importlib.util.find_spec("pip"):
    folders = [sysconfig.get_config_var("WHEEL_PKG_DIR") or "",
               os.path.join(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")]
    wheels = [w for f in folders if f for w in glob.glob(os.path.join(f, "pip-*.whl"))]
    if not wheels:
        sys.exit({_NO_PIP})
    sys.path.insert(0, wheels[0])
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""


def pip(python: str, *arguments: str) -> None:
    """Run pip for the interpreter `python`. On a terminal, its progress bars show."""
    options = [*arguments, "--disable-pip-version-check", "--no-input", "--only-binary=:all:"]
    commands = [[python, "-c", _PIP, *options]]
    if other := shutil.which("pip3") or shutil.which("pip"):
        commands.append([other, "--python", python, *options])
    for command in commands:
        done = subprocess.run(
            command,
            stdout=2 if sys.stderr.isatty() else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={**os.environ, "PIP_REQUIRE_VIRTUALENV": "0"},  # only the cache is written to
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode == 0:
            return
        if done.returncode != _NO_PIP:
            raise FastNNError(f"pip could not fetch what Triton needs: {done.stderr[-1500:]}")
    raise FastNNError(f"the local Triton is fetched with pip, and {python} has none: install pip")
