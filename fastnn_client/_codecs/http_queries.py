"""The control plane over HTTP."""

from typing import Any
from urllib.parse import quote

from fastnn_client._codecs.documents import read_json, write_json
from fastnn_client._codecs.http import model_path
from fastnn_client._errors import ProtocolError
from fastnn_client._protocol.messages import Answer, Query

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
}
# These answer with a status alone, or with a bare list; the key is the one that gRPC uses.
_FLAGS = {"ServerLive": "live", "ServerReady": "ready", "ModelReady": "ready"}
_LISTS = {"RepositoryIndex": "models", "SystemSharedMemoryStatus": "regions"}


def encode_query(query: Query) -> tuple[str, str, bytes]:
    """The method, the path and the body."""
    fields = dict(query.fields)
    name = fields.pop("name", "") or fields.pop("model_name", "")
    model = model_path(name, fields.pop("version", "")).rstrip("/")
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
