"""Makes the weights of an ONNX file smaller, with ONNX Runtime's own tools."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastnn_client._errors import InputError
from fastnn_client._export.writers import quietly

_ONE_FILE_BYTES = 2**31 - 2**20  # protobuf's limit
_BLOCK = 128  # the numbers that share one scale
_INT8_ARITHMETIC = 4


def chosen_precision(dtype: object, quantize: str | None, format: str) -> str | None:
    """`fp16`, `int8`, or `None` for the weights as they are."""
    kind = str(dtype or "fp32").removeprefix("torch.").replace("float", "fp")
    if kind not in ("fp32", "fp16"):
        raise InputError(f"'{dtype}' is not a dtype to export: choose fp32 or fp16")
    if quantize not in (None, "int8"):
        raise InputError(f"'{quantize}' is not a way to quantize: choose int8")
    if quantize and kind == "fp16":
        raise InputError("choose either --dtype fp16 or --quantize int8")
    precision = "fp16" if kind == "fp16" else quantize
    if precision and format != "onnx":
        raise InputError(
            f"{precision} is made by ONNX Runtime's tools, so it needs the format onnx"
        )
    return precision


def shrink(path: Path, precision: str) -> None:
    """Replace the file and its external weights. Inputs and outputs keep their types."""
    import onnx

    with _leaving_logging_alone():
        model = _as_fp16(path) if precision == "fp16" else _as_int8(path)
    for file in filter(Path.is_file, list(path.parent.iterdir())):
        file.unlink()
    is_large = sum(len(weights.raw_data) for weights in model.graph.initializer) > _ONE_FILE_BYTES
    onnx.save(model, path, save_as_external_data=is_large, location=f"{path.name}.data")


def _as_fp16(path: Path) -> Any:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(str(path), keep_io_types=True))
    model.topological_sort()
    return model.model


def _as_int8(path: Path) -> Any:
    """Each row's activations get scales of their own, where dynamic int8 has one for the batch."""
    import onnx
    from onnxruntime.quantization import matmul_nbits_quantizer as blocks
    from onnxruntime.quantization import quantize_dynamic

    graph = onnx.load(path, load_external_data=False).graph
    weights = {one.name for one in graph.initializer}
    others = [node.name for node in graph.node if not weights.intersection(node.input[:1])]
    with tempfile.TemporaryDirectory() as temporary:
        # Only embedding tables here, which takes no activations. It also turns Gemm into MatMul.
        tables = str(Path(temporary, path.name))
        quantize_dynamic(
            path, tables, ["Gather"], nodes_to_exclude=others, use_external_data_format=True
        )
        scheme = blocks.DefaultWeightOnlyQuantConfig(_BLOCK, True, _INT8_ARITHMETIC, bits=8)
        quantizer = blocks.MatMulNBitsQuantizer(onnx.load(tables), algo_config=scheme)
        quantizer.process()
    model = quantizer.model.model
    if not {"MatMulNBits", "DequantizeLinear"} & {node.op_type for node in model.graph.node}:
        raise InputError("int8 covers linear layers and embeddings, and it has none: try fp16")
    return model


@contextmanager
def _leaving_logging_alone() -> Iterator[None]:
    """These tools set up the root logger unless it has a handler."""
    with quietly():
        logging.root.addHandler(handler := logging.NullHandler())
        try:
            yield
        finally:
            logging.root.removeHandler(handler)
