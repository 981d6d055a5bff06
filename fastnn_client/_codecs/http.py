"""The messages of HTTP. An inference is a JSON header, followed by the tensors as binary."""

import base64
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from fastnn_client._binding.splitting import wire_size
from fastnn_client._codecs.documents import json_values, read_json, read_object, write_json
from fastnn_client._codecs.tensors import Buffer, Layout, encode_tensor, layout_of
from fastnn_client._errors import InputError, ProtocolError
from fastnn_client._protocol import limits
from fastnn_client._protocol.call_options import Parameters
from fastnn_client._protocol.datatypes import FLOATS, HALF_FLOATS
from fastnn_client._protocol.messages import Answer, Placement, Query, Reply, Request

REMEMBERED_HEADER_BYTES = 4096  # a model's replies mostly repeat one header, to the byte
_ROUTES = {
    "ServerLive": ("GET", "/v2/health/live"),
    "ServerReady": ("GET", "/v2/health/ready"),
    "ServerMetadata": ("GET", "/v2"),
    "ModelReady": ("GET", "{model}/ready"),
    "ModelMetadata": ("GET", "{model}"),
    "ModelConfig": ("GET", "{model}/config"),
    "ModelStatistics": ("GET", "{model}/stats"),
    "RepositoryIndex": ("POST", "/v2/repository/index"),
    "RepositoryModelLoad": ("POST", "/v2/repository/models/{name}/load"),
    "RepositoryModelUnload": ("POST", "/v2/repository/models/{name}/unload"),
    "SystemSharedMemoryStatus": ("GET", "/v2/systemsharedmemory/status"),
    "SystemSharedMemoryRegister": ("POST", "/v2/systemsharedmemory/region/{name}/register"),
    "SystemSharedMemoryUnregister": ("POST", "/v2/systemsharedmemory/region/{name}/unregister"),
    "CudaSharedMemoryStatus": ("GET", "/v2/cudasharedmemory/status"),
    "CudaSharedMemoryRegister": ("POST", "/v2/cudasharedmemory/region/{name}/register"),
    "CudaSharedMemoryUnregister": ("POST", "/v2/cudasharedmemory/region/{name}/unregister"),
}
# These answer with a status alone, or with a bare list; the key is the one that gRPC uses.
_FLAGS = {"ServerLive": "live", "ServerReady": "ready", "ModelReady": "ready"}
_LISTS = {
    "RepositoryIndex": "models",
    "SystemSharedMemoryStatus": "regions",
    "CudaSharedMemoryStatus": "regions",
}


class Entry(NamedTuple):
    """One output of a reply: `binary_size` bytes that follow, or `data`, or in shared memory."""

    layout: Layout
    binary_size: int | None
    data: Any


class Header(NamedTuple):
    model: str
    version: str
    entries: tuple[Entry, ...]
    parameters: Parameters


@lru_cache(maxsize=256)
def model_path(name: str, version: str = "") -> str:
    return f"/v2/models/{quote(name, safe='')}" + (
        f"/versions/{quote(version, safe='')}" if version else ""
    )


def encode_request(request: Request) -> list[Buffer]:
    """The body's parts. The first is the JSON header."""
    call = request.call
    has_options = call.parameters or call.request_id or named_outputs(request) or not call.binary
    if not (has_options or request.placed_inputs):
        raw = [encode_tensor(tensor) for tensor in request.inputs]
        shapes = tuple([(t.name, t.datatype, t.array.shape) for t in request.inputs])
        return [_plain_header(shapes, tuple(map(len, raw))), *raw]
    inputs, buffers = [], []
    for tensor in request.inputs:
        entry: dict[str, Any] = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": tensor.array.shape,
        }
        if tensor.name in request.placed_inputs:
            entry["parameters"] = placement_parameters(request.placed_inputs[tensor.name])
        elif not request.call.binary and (values := json_values(tensor)) is not None:
            entry["data"] = values
        else:
            buffers.append(encode_tensor(tensor))
            entry["parameters"] = {"binary_data_size": len(buffers[-1])}
        inputs.append(entry)

    header: dict[str, Any] = {
        "inputs": inputs,
        "parameters": {**request.call.parameters, "binary_data_output": request.call.binary},
    }
    if names := named_outputs(request, always=not request.call.binary):
        header["outputs"] = [
            {
                "name": output.name,
                "parameters": placement_parameters(request.placed_outputs[output.name])
                if output.name in request.placed_outputs
                else {"binary_data": request.call.binary or output.datatype in HALF_FLOATS},
            }
            for output in request.spec.outputs
            if output.name in names
        ]
    if request.call.request_id:
        header["id"] = request.call.request_id
    return [write_json(header), *buffers]


@lru_cache(maxsize=256)
def _plain_header(shapes: tuple[Any, ...], sizes: tuple[int, ...]) -> bytes:
    inputs = [
        {"name": name, "datatype": kind, "shape": shape, "parameters": {"binary_data_size": size}}
        for (name, kind, shape), size in zip(shapes, sizes, strict=True)
    ]
    return write_json({"inputs": inputs, "parameters": {"binary_data_output": True}})


def encode_plain_json(request: Request) -> bytes:
    """The body for a server that lacks the extension for binary tensors."""
    inputs = []
    for tensor in request.inputs:
        values = tensor.array.ravel().tolist() if tensor.datatype == "FP16" else json_values(tensor)
        if values is None or (tensor.datatype in FLOATS and not np.isfinite(tensor.array).all()):
            raise InputError(
                f"this server takes only JSON over HTTP, which cannot hold input {tensor.name!r} "
                "(BF16, NaN, infinity, or bytes that are not text): use gRPC (grpc://)"
            )
        name, datatype, array = tensor
        inputs.append({"name": name, "datatype": datatype, "shape": array.shape, "data": values})
    document: dict[str, Any] = {"inputs": inputs}
    if names := named_outputs(request):
        document["outputs"] = [{"name": name} for name in names]
    if request.call.parameters:
        document["parameters"] = dict(request.call.parameters)
    if request.call.request_id:
        document["id"] = request.call.request_id
    return write_json(document)


def named_outputs(request: Request, *, always: bool = False) -> tuple[str, ...]:
    """The outputs to ask for by name. Triton takes none for all, but other servers choose."""
    if always or request.placed_outputs or not request.spec.config_known:
        return request.call.outputs or tuple(output.name for output in request.spec.outputs)
    return request.call.outputs


def placement_parameters(placement: Placement) -> Parameters:
    return {
        "shared_memory_region": placement.region,
        "shared_memory_offset": placement.offset,
        "shared_memory_byte_size": len(placement.memory),
    }


def decode_header(raw: bytes) -> Header:
    return (_remembered if len(raw) <= REMEMBERED_HEADER_BYTES else _decode_header)(raw)


def _decode_header(raw: bytes) -> Header:
    document = read_object(raw)
    try:
        entries = tuple(
            Entry(
                layout_of(output["name"], output["datatype"], output["shape"]),
                (output.get("parameters") or {}).get("binary_data_size"),
                output.get("data"),
            )
            for output in document["outputs"]
        )
        parameters = {k: v for k, v in (document.get("parameters") or {}).items() if v is not None}
    except (KeyError, TypeError, AttributeError, ValueError):
        raise ProtocolError(
            f"the reply is no inference response: {str(document)[:300]!r}"
        ) from None
    for layout, size, _ in entries:
        if size is not None and (
            type(size) is not int or size < 0 or layout.size not in (None, size)
        ):
            raise ProtocolError(
                f"output {layout.name!r} ({layout.datatype} {list(layout.shape)}) "
                f"cannot take the {size!r} bytes that the reply states"
            )
    if sum(entry.binary_size or 0 for entry in entries) > limits.MESSAGE_BYTES:
        raise ProtocolError(f"the reply is over the limit of {limits.MESSAGE_BYTES} bytes")
    model, version = document.get("model_name") or "", document.get("model_version") or ""
    return Header(str(model), str(version), entries, parameters)


_remembered = lru_cache(maxsize=256)(_decode_header)


def render_response(reply: Reply, as_json: bool) -> dict[str, Any]:
    """The reply as tritonclient's HTTP result shows it."""
    outputs = []
    for tensor in reply.outputs:
        values = None if reply.binary else json_values(tensor)
        outputs.append(
            {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.array.shape)}
            | (
                {"parameters": {"binary_data_size": wire_size(tensor)}}
                if values is None
                else {"data": values}
            )
        )
    response = {"model_name": reply.model, "model_version": reply.version, "outputs": outputs}
    more = {"id": reply.request_id, "parameters": dict(reply.parameters)}
    return response | {key: value for key, value in more.items() if value}


def encode_query(query: Query) -> tuple[str, str, bytes]:
    """The method, the path and the body."""
    fields = dict(query.fields)
    name = fields.pop("name", "") or fields.pop("model_name", "")
    model = model_path(name, fields.pop("version", "")).rstrip("/")
    if "raw_handle" in fields:
        fields["raw_handle"] = {"b64": base64.b64encode(fields["raw_handle"]).decode()}
    verb, route = _ROUTES[query.method]
    path = route.format(model=model, name=quote(name, safe=""))
    return verb, path, write_json(fields) if verb == "POST" else b""


def takes_binary(server: dict[str, Any]) -> bool:
    """Whether a server with this metadata has the extension for binary tensors."""
    # KServe has it, and does not list it.
    return "binary_tensor_data" in str(server.get("extensions")) or server.get("name") == "kserve"


def is_answer(query: Query, status: int) -> bool:
    """Whether the status is an answer, and not an error."""
    return status == 200 or (status == 400 and query.method in _FLAGS)


def decode_answer(query: Query, status: int, body: bytes) -> Answer:
    if query.method in _FLAGS:
        return Answer({_FLAGS[query.method]: status == 200}, status == 200)
    if query.known is not None and body == query.known.raw:
        return query.known
    native = read_json(body or b"{}")
    key = _LISTS.get(query.method)
    if key and isinstance(native, list) and all(isinstance(entry, dict) for entry in native):
        return Answer({key: native}, native)
    if key or not isinstance(native, dict):
        raise ProtocolError(f"the answer to {query.method} is malformed: {str(native)[:300]!r}")
    return Answer(native, native, body)
