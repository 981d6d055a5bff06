"""CUDA shared memory, as far as a CPU allows.

The stand-in for the CUDA runtime hands out files in /dev/shm, and the CPU counts as its GPU. A
proxy registers those with the real Triton as system memory, so a real model reads and writes them.
"""

import base64
import contextlib
import ctypes
import http.server
import json
import mmap
import secrets
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from client.driving import eventually, executions
from client.internals import override

from fastnn_client import FastNNClient, InputError, ServerError

X = torch.arange(1000, 1022).reshape(11, 2)


class Runtime:
    """What the client calls of `cuda.bindings.runtime`. A handle holds a file's name."""

    def __init__(self):
        self.allocated, self.is_full, self.misleads = {}, False, False

    def cudaSetDevice(self, number):
        return (0,)

    def cudaMalloc(self, size):
        if self.is_full:
            return SimpleNamespace(name="cudaErrorMemoryAllocation"), None
        file = Path("/dev/shm", f"stand-in-{secrets.token_hex(8)}")
        file.write_bytes(bytes(size))
        with file.open("r+b") as opened:
            shared = mmap.mmap(-1 if self.misleads else opened.fileno(), size)
        memory = torch.frombuffer(shared, dtype=torch.uint8)
        self.allocated[memory.data_ptr()] = file, memory
        return 0, memory.data_ptr()

    def cudaIpcGetMemHandle(self, pointer):
        raw = ctypes.create_string_buffer(self.allocated[pointer][0].name.encode(), 64)
        return 0, SimpleNamespace(getPtr=lambda: ctypes.addressof(raw))

    def cudaFree(self, pointer):
        self.allocated.pop(pointer)[0].unlink()
        return (0,)

    def as_tensor(self, holder):
        layout = holder.__cuda_array_interface__
        return self.allocated[layout["data"][0]][1].view(layout["shape"])


@pytest.fixture
def runtime(monkeypatch):
    made = Runtime()
    monkeypatch.setitem(sys.modules, "cuda", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(runtime=made))
    monkeypatch.setattr(torch, "as_tensor", made.as_tensor)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    override(monkeypatch, shared_gpu=torch.device("cpu"))
    yield made
    for pointer in list(made.allocated):
        made.cudaFree(pointer)


@pytest.fixture
def proxy(zoo, runtime):
    """`devices` holds each registration's `device_id`. It ignores `puts_off` unregistrations."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            path = self.path.replace("cudasharedmemory", "systemsharedmemory")
            if path != self.path and path.endswith("/register"):
                asked = json.loads(body)
                server.devices.append(asked["device_id"])
                name = base64.b64decode(asked["raw_handle"]["b64"]).rstrip(b"\0").decode()
                body = json.dumps({"key": f"/{name}", "byte_size": asked["byte_size"]}).encode()
            elif path.endswith("/unregister") and server.puts_off:
                server.allocated_meanwhile.append(len(runtime.allocated))
                server.puts_off -= 1
                path = "/v2/systemsharedmemory/region/none/unregister"
            headers = {k: v for k, v in self.headers.items() if k != "Content-Length"}
            onward = urllib.request.Request(zoo.http_url + path, body, headers, method=self.command)
            try:
                reply = urllib.request.urlopen(onward)
            except urllib.error.HTTPError as error:
                reply = error
            with reply:
                body = reply.read()
            self.send_response_only(reply.status)
            for name in {"Content-Type", "Inference-Header-Content-Length"} & set(reply.headers):
                self.send_header(name, reply.headers[name])
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = forward

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.devices, server.puts_off, server.allocated_meanwhile = [], 0, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=[0, 2], ids=["sync", "async"])
def on_gpu(request, connectors, runtime, proxy):
    connect = connectors[request.param]
    yield lambda model, **options: connect(proxy.url, model, **{"shared_memory": "cuda"} | options)
    for client in connect.clients:  # while the proxy is there
        client.close()


def test_without_a_gpu_system_memory_is_used(connect, zoo, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert connect(zoo, "rows", shared_memory="cuda").request(X).x_out.tolist() == X.tolist()
    assert caplog.text.count("using system shared memory: torch sees no GPU") == 1
    assert "using the socket" not in caplog.text


def test_a_real_server_that_cannot_open_the_handle_gets_system_memory(
    connect, zoo, runtime, caplog
):
    client = connect(zoo, "rows", shared_memory="cuda", retries=0)
    assert all(client.request(X[:4]).x_out.tolist() == X[:4].tolist() for _ in range(2))
    assert caplog.text.count("failed to register") == caplog.text.count("using system") == 1
    assert not runtime.allocated


def test_tensors_are_cast_split_and_joined_without_the_host(on_gpu, runtime, monkeypatch, caplog):
    client = on_gpu("rows")
    client.request(X)  # which shows the outputs' sizes
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "numpy", None)
        patch.setattr(torch, "from_numpy", None)
        first, second = client.request(X), client.request(X.T.contiguous().T + 1)
    assert (first.x_out.dtype, first.x_out.tolist()) == (torch.int32, X.tolist())
    assert second.x_out.tolist() == (X + 1).tolist()
    assert first.get_output("x_out")["shape"] == [11, 2]
    assert runtime.allocated
    client.close()
    assert (runtime.allocated, caplog.text) == ({}, "")


def test_every_kind_of_input_gives_what_the_socket_gives(on_gpu, zoo):
    thirds = torch.tensor([1 / 3, -float("inf"), 2e4])
    batch = {
        **dict.fromkeys(["FP16", "BF16", "FP32", "FP64"], thirds.requires_grad_()),
        "BOOL": torch.tensor([1, 0]),
        "INT8": torch.tensor([True, False]),
        "UINT32": [1, 2],
        "INT64": torch.ones(0),
        "BYTES": ["a", "bc"],
    }
    client, expected = on_gpu("dtypes"), FastNNClient(zoo.http_url, "dtypes").request(batch)
    for _ in range(3):
        out = client.request(batch)
        assert {k: (v.dtype, v.tolist()) for k, v in out.items()} == {
            k: (v.dtype, v.tolist()) for k, v in expected.items()
        }
    for name, value, words in [("INT8", 300, "does not fit"), ("FP16", 1e9, "too large")]:
        with pytest.raises(InputError, match=words):
            client.request({name: torch.tensor([value])})


def test_streams_and_sequences_take_such_tensors_too(on_gpu):
    assert [int(out.tick) for out in on_gpu("ticker").stream(torch.tensor([[5]]))] == [5, 6, 7]
    with on_gpu("accumulator").sequence() as steps:
        assert [int(steps.request(torch.tensor([[2]])).sum) for _ in range(3)] == [2, 4, 6]


def test_a_handle_that_opens_on_other_memory_gives_no_wrong_answer(on_gpu, runtime, caplog):
    runtime.misleads = True
    client = on_gpu("rows")
    assert all(client.request(X[:4]).x_out.tolist() == X[:4].tolist() for _ in range(3))
    assert caplog.text.count("did not arrive in CUDA shared memory") == 1

    once = on_gpu("named", retries=0)
    before = executions(once)
    with pytest.raises(ServerError, match="did not arrive"):
        once.request(X[:1, :1])
    assert once.request(X[:1, :1]).x_out.tolist() == [[1000]]
    eventually(lambda: executions(once) == before + 2)


def test_a_full_gpu_leaves_it_to_system_memory(on_gpu, runtime, caplog):
    runtime.is_full = True
    assert on_gpu("rows").request(X).x_out.tolist() == X.tolist()
    assert "cudaMalloc gave cudaErrorMemoryAllocation" in caplog.text


def test_memory_is_freed_only_once_the_server_has_let_go(on_gpu, runtime, proxy):
    client = on_gpu("named", shared_memory="cuda:3")
    client.request(X[:1, :1])
    proxy.puts_off = 2  # as Triton does from 24.12, while a request uses the region
    client.close()
    assert (proxy.allocated_meanwhile, runtime.allocated, proxy.devices) == ([1, 1], {}, [3])
