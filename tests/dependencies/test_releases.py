"""The releases that a fresh install gets, and the lowest that setup.cfg allows."""

import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastnn-tests")
EXTRAS = ["serve", "parquet", "excel", "detection", "generation", "speech", "lora"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize(
    "name",
    [
        "torch.jit._trace:trace",
        "torch.jit._serialization:load",
        "torch.jit._serialization:save",
        "torch._C:_jit_onnx_log",
        "torch._C:_jit_pass_inline",
        "torch._C:DeviceObjType.get",
        "torch._C:ScriptModule._method_names",
        "torch._C:ScriptModule._get_method",
    ],
)
def test_torch_still_has_the_private_names_that_exports_use(name):
    assert callable(pkgutil.resolve_name(name))


@pytest.mark.full
@pytest.mark.timeout(3600)  # the first run downloads several gigabytes
@pytest.mark.parametrize("resolution", ["highest", "lowest-direct"])
def test_the_main_tasks_run(resolution, tmp_path):
    folder = CACHE / f"{resolution}-{sys.implementation.cache_tag}"
    python, uv = folder / "bin/python", [sys.executable, "-m", "uv"]
    extras = [f"--extra={name}" for name in EXTRAS + ["lm-eval"] * (resolution == "highest")]
    run(*uv, "venv", "--allow-existing", f"--python={sys.executable}", folder)
    wanted = ["-r", ROOT / "setup.cfg", *extras, f"--resolution={resolution}"]
    wanted += ["timm"] * (resolution == "highest")  # its torchvision must match torch's build
    run(*uv, "pip", "install", f"--python={python}", "--upgrade", *wanted)
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    run(python, Path(__file__).with_name("main_tasks.py"), tmp_path, env=variables, cwd=tmp_path)
