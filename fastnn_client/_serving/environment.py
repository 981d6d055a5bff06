"""The Python environment that served models run in: numpy 1 in front of what they import."""

import os
import platform
from collections.abc import Collection
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from fastnn_client._errors import require_extra
from fastnn_client._export.cache import announce, cached, pip
from fastnn_client._serving.interpreters import Interpreter

_NUMPY = "numpy==1.26.4"
_DISTRIBUTIONS = {
    "PIL": "pillow",
    "onnxruntime": "onnxruntime",
    "piper": "piper-tts",
    "huggingface_hub": "huggingface_hub",
    "torch": "torch",
    "transformers": "transformers",
}

# The backend puts the current folder on the path after it has read this, so each import looks.
_WITHOUT_CURRENT_FOLDER = (
    "import sys, types; sys.meta_path.insert(0, types.SimpleNamespace("
    "find_spec=lambda *_: sys.path.remove('') if '' in sys.path else None))"
)


def build_environment(
    folder: Path, python: Interpreter, imports: Collection[str]
) -> dict[str, str]:
    """Lay out a thin virtual environment in `folder`, and return the server's variables."""
    if "piper" in imports:  # GPL-3.0, so never installed unless the user opted in
        require_extra("tts", "the tts model", "piper")
    if "onnxruntime" in imports and python.shares_our_packages:
        require_extra("serve", "serving an ONNX model", "onnxruntime")
    packages = [_install(python, _NUMPY)]
    if not python.shares_our_packages:
        packages += [
            _install(python, _no_newer_than_ours(distribution))
            for module, distribution in reversed(_DISTRIBUTIONS.items())
            if module in imports and not PathFinder.find_spec(module, list(python.sites))
        ]
    inherited = os.environ.get("PYTHONPATH", "") if python.shares_our_packages else ""
    paths = [*packages, *(Path(path).absolute() for path in inherited.split(os.pathsep) if path)]
    # addsitedir also follows the .pth files of editable installs.
    lines = [f"import sys; sys.path.append({str(path)!a})" for path in paths]
    lines += [f"import site; site.addsitedir({site!a})" for site in python.sites]

    site_packages = folder / f"lib/python{python.version}/site-packages"
    site_packages.mkdir(parents=True)
    if "fastnn_client" in imports:
        (site_packages / "fastnn_client").symlink_to(Path(__file__).parents[1])
    (site_packages / "fastnn.pth").write_text("\n".join([*lines, _WITHOUT_CURRENT_FOLDER, ""]))
    (folder / "pyvenv.cfg").write_text(
        f"home = {Path(python.base).parent}\ninclude-system-site-packages = false\n"
    )
    (folder / "bin").mkdir()
    (folder / "bin/python3").symlink_to(python.base)
    (folder / "lib" / Path(python.library).name).symlink_to(python.library)

    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
    # The backend takes its environment from the first python3 on PATH.
    for name, first in (("PATH", folder / "bin"), ("LD_LIBRARY_PATH", folder / "lib")):
        variables[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    # Idle threads that spin would take the core that the client needs.
    variables.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    variables["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    variables["PYTHONUNBUFFERED"] = "1"
    return variables


def _no_newer_than_ours(distribution: str) -> str:
    try:
        return f"{distribution}<={metadata.version(distribution).partition('+')[0]}"
    except metadata.PackageNotFoundError:
        return distribution


def _install(python: Interpreter, requirement: str) -> Path:
    def install(folder: Path) -> None:
        announce(f"Installing {requirement} for Triton's Python {python.version}, once")
        requirements = dict.fromkeys([requirement, _NUMPY])
        pip(python.executable, "install", *requirements, f"--target={folder}", "--no-user")

    name = requirement.replace("<=", "-").replace("==", "-")
    return cached(f"packages/{python.version}-{platform.machine()}/{name}", install)
