"""Writes a module as ONNX or TorchScript, and reads the file back to be checked."""

import io
import logging
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastnn_client._export.signature import Batch, Flattened

Axes = Collection[tuple[str, int]]
Runner = Callable[[Batch], Sequence[torch.Tensor]]
Writer = Callable[[Flattened, Batch, Axes, Path], None]

_OPSET = 18  # old enough for the ONNX Runtime in NVIDIA's containers of 2023


@dataclass(frozen=True)
class Format:
    backend: str
    file: str
    writers: tuple[Writer, ...]  # tried in turn
    read: Callable[[Path], Runner]


def _capture_onnx(module: Flattened, batch: Batch, free: Axes, path: Path) -> None:
    shapes = tuple(
        {axis: torch.export.Dim.AUTO for owner, axis in free if owner == name} for name in batch
    )
    program = torch.onnx.export(
        module,
        tuple(batch.values()),
        input_names=list(batch),
        output_names=module.output_names,
        dynamic_shapes=(shapes,),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)


def _trace_onnx(module: Flattened, batch: Batch, free: Axes, path: Path) -> None:
    """The older exporter goes first: it takes 6 s for DETR, where graph capture takes minutes."""
    axes = {name: {a: f"{name}_{a}" for owner, a in free if owner == name} for name in batch}
    for name, output in module.run(batch).items():
        axes[name] = {axis: f"{name}_{axis}" for axis in range(output.dim())}
    scripted = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
    torch.onnx.export(
        _trace(module, batch) if scripted else module,
        tuple(batch.values()),
        path,
        input_names=list(batch),
        output_names=module.output_names,
        dynamic_axes=axes,
        opset_version=_OPSET,
        dynamo=False,
    )


def _read_onnx(path: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    return lambda batch: [
        torch.from_numpy(array)
        for array in session.run(None, {name: x.numpy() for name, x in batch.items()})
    ]


def _trace(module: Flattened, batch: Batch) -> torch.jit.ScriptModule:
    # Remote code lives in a package named by a hash, which TorchScript cannot read back.
    classes: set[Any] = {type(part) for part in module.modules()}
    for cls in classes:
        if not all(map(str.isidentifier, cls.__module__.split("."))):
            path = re.sub(r"\W", "_", cls.__module__)
            cls._jit_override_qualname = f"__torch__._{path}.{cls.__name__}"
    inputs = tuple(tensor.clone() for tensor in batch.values())
    traced: torch.jit.ScriptModule = torch.jit.trace(module, inputs, check_trace=False)
    return traced


def _trace_torchscript(module: Flattened, batch: Batch, free: Axes, path: Path) -> None:
    # Names need no `__0` suffix: without one, Triton goes by the order in the config.
    torch.jit.save(_trace(module, batch), path)


def _read_torchscript(path: Path) -> Runner:
    loaded = torch.jit.load(path)
    return lambda batch: loaded(*(tensor.clone() for tensor in batch.values()))


FORMATS = {
    "onnx": Format("onnxruntime", "model.onnx", (_trace_onnx, _capture_onnx), _read_onnx),
    "torchscript": Format("pytorch", "model.pt", (_trace_torchscript,), _read_torchscript),
}


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters warn of what might go wrong. The check afterwards finds what did."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
