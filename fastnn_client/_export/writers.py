"""Writes a module as ONNX or TorchScript, and reads the file back to be checked."""

import io
import logging
import re
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

# From 2.16, torch.jit no longer exposes its functions.
from torch.jit._serialization import load, save
from torch.jit._trace import TracerWarning, trace

from fastnn_client._errors import FastNNError
from fastnn_client._export.signature import Batch, Flattened, Port

Axes = Collection[tuple[str, int]]
Runner = Callable[[Batch], Sequence[torch.Tensor]]
Writer = Callable[[Flattened, Batch, Axes, Path], None]

_OPSET = 18  # old enough for the ONNX Runtime in NVIDIA's containers of 2023
_FLOATS = (torch.float16, torch.float32, torch.float64)
_DTYPES = (*_FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
# These take lengths or indices that must lie on the CPU, wherever the data is.
_CPU_OPERATORS = ("aten::_pack_padded_sequence", "aten::_pad_packed_sequence", "aten::tensor_split")
_LIBRARIES = (
    *("torch.onnx", "torch.export", "torch._export", "torch.fx", "onnxscript", "onnx_ir"),
    *("onnxruntime", "transformers", "sentence_transformers"),
)
_QUIET = threading.RLock()


@dataclass(frozen=True)
class Format:
    backend: str
    file: str
    dtypes: tuple[torch.dtype, ...]  # of inputs and outputs
    writers: tuple[Writer, ...]  # tried in turn. With none, the original itself is served
    adapt: Callable[[Path, Sequence[Port]], bool]  # to the backend; true if it needs the CPU
    read: Callable[[Path, Sequence[Port]], Runner]


def _capture_onnx(module: Flattened, batch: Batch, free: Axes, path: Path) -> None:
    shapes = tuple(
        {axis: torch.export.Dim.AUTO for owner, axis in free if owner == name} for name in batch
    )
    with redirect_stderr(io.StringIO()):  # when it fails, it prints the whole graph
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
    """The exporter that torch means to remove. While it lasts it goes first, as it is many times
    faster, and on torch 2.6 the only one that converts transformers' models.
    """
    axes = {name: {a: f"{name}_{a}" for owner, a in free if owner == name} for name in batch}
    for name, output in module.run(batch).items():
        axes[name] = {axis: f"{name}_{axis}" for axis in range(output.dim())}
    scripted = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
    # When it fails, this prints the whole graph to stdout, from C++.
    with mock.patch.object(torch._C, "_jit_onnx_log"):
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


def _declare_output_sizes(path: Path, outputs: Sequence[Port]) -> bool:
    """The native backend loads a model only if its outputs' sizes equal those in the config."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    for declared, port in zip(model.graph.output, outputs, strict=True):
        dims = declared.type.tensor_type.shape.dim
        del dims[:]
        for axis, size in enumerate(port.shape):
            if size < 0:
                dims.add(dim_param=f"{port.name}_{axis}")
            else:
                dims.add(dim_value=size)
    onnx.save(model, path)
    return False


def _read_onnx(path: Path, outputs: Sequence[Port]) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    for found, port in zip(session.get_outputs(), outputs, strict=True):
        sizes = tuple(size if isinstance(size, int) else -1 for size in found.shape)
        if sizes != port.shape:
            raise FastNNError(f"its {port.name} has sizes {list(sizes)}, not {list(port.shape)}")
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
    traced: torch.jit.ScriptModule = trace(module, inputs, check_trace=False)
    return traced


def _trace_torchscript(module: Flattened, batch: Batch, free: Axes, path: Path) -> None:
    # Names need no `__0` suffix: without one, Triton goes by the order in the config.
    save(_trace(module, batch), path)


def _remove_devices(path: Path, outputs: Sequence[Port]) -> bool:
    """A trace writes down the device on which it made each tensor. Triton moves only weights."""
    loaded = load(path)  # a copy, as scripted parts share their graphs with the original
    # Inside a submodule the first argument may be a size, which stays on the CPU.
    torch._C._jit_pass_inline(loaded.graph)
    if any(loaded.graph.findAllNodes(operator) for operator in _CPU_OPERATORS):
        return True
    for part in loaded.modules():
        for name in part._c._method_names():
            _follow_input_device(part._c._get_method(name).graph)
    save(loaded, path)
    return False


def _follow_input_device(graph: Any) -> None:
    constants = graph.findAllNodes("prim::Constant")
    devices = [node for node in constants if node.output().type().kind() == "DeviceObjType"]
    tensors = [value for value in graph.inputs() if value.type().kind() == "TensorType"]
    if devices and tensors:
        device = graph.prependNode(graph.create("prim::device", tensors[:1])).output()
        device.setType(torch._C.DeviceObjType.get())
        for node in devices:
            node.output().replaceAllUsesWith(device)
            node.destroy()


def _read_torchscript(path: Path, outputs: Sequence[Port]) -> Runner:
    loaded = load(path)
    return lambda batch: loaded(*(tensor.clone() for tensor in batch.values()))


FORMATS = {
    "onnx": Format(
        backend="onnxruntime",
        file="model.onnx",
        dtypes=(*_DTYPES, *_UNSIGNED),
        writers=(_trace_onnx, _capture_onnx),
        adapt=_declare_output_sizes,
        read=_read_onnx,
    ),
    "torchscript": Format(
        backend="pytorch",
        file="model.pt",
        dtypes=_DTYPES,
        writers=(_trace_torchscript,),
        adapt=_remove_devices,
        read=_read_torchscript,
    ),
}
FORMATS["transformers"] = replace(
    FORMATS["torchscript"], backend="transformers", file="transformers.json", writers=()
)


@contextmanager
def quietly() -> Iterator[None]:
    """The libraries warn of what might go wrong. The check afterwards finds what did.

    The caller's own warnings and logs still show. One thread at a time is in here, so that each
    puts back the caller's settings and not another's.
    """
    with _QUIET, warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module=r"(torch|transformers|onnx|copyreg|fastnn_client)")
        warnings.filterwarnings("ignore", category=TracerWarning)
        for logger in map(logging.getLogger, _LIBRARIES):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


@contextmanager
def without_load_report() -> Iterator[None]:
    """What transformers would report is checked here."""
    from transformers.utils import logging

    # Downloads keep their progress bars; mapping weights takes a moment and needs none.
    set_hook = getattr(
        logging, "set_tqdm_hook", lambda hook: None
    )  # transformers 4 has no such bar
    with quietly():
        hook = set_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
        try:
            yield
        finally:
            set_hook(hook)


@contextmanager
def traceable() -> Iterator[None]:
    """transformers 4 makes a causal mask with `vmap`, which cannot be traced."""
    masking = sys.modules.get("transformers.masking_utils")
    with torch.no_grad(), ExitStack() as stack:
        if hasattr(masking, "_vmap_for_bhqkv"):
            stack.enter_context(mock.patch.object(masking, "_vmap_for_bhqkv", _broadcasting))
            stack.enter_context(mock.patch.object(masking, "TransformGetItemToIndex", nullcontext))
        yield


def _broadcasting(is_seen: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def mask(*ranges: torch.Tensor) -> torch.Tensor:
        rows, heads, queries, keys = ranges
        seen = is_seen(rows[:, None, None, None], heads[:, None, None], queries[:, None], keys)
        return seen.expand(*(one.shape[0] for one in ranges))

    return mask
