"""tritonclient and plain HTTP, so that the server's tests do not depend on our own client."""

import json
import queue
import time
import urllib.request
from contextlib import closing, contextmanager

import numpy as np
import psutil
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


@contextmanager
def connect(server):
    with closing(triton.InferenceServerClient(server.grpc_url.removeprefix("grpc://"))) as client:
        yield client


def tensors(values):
    result = []
    for name, value in values.items():
        if isinstance(value, str | bytes):
            array = np.array([value.encode() if isinstance(value, str) else value], dtype=object)
        else:
            array = np.atleast_1d(np.asarray(value))
        tensor = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        result.append(tensor.set_data_from_numpy(array))
    return result


def arrays(result):
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def infer(server, model, values, version=""):
    with connect(server) as client:
        return arrays(client.infer(model, tensors(values), version))


def stream(server, model, values):
    """Yield responses up to the final flag. Closing the generator cancels the request."""
    events = queue.Queue()
    with connect(server) as client:
        client.start_stream(lambda result, error: events.put(error or result))
        try:
            client.async_stream_infer(model, tensors(values), enable_empty_final_response=True)
            while True:
                event = events.get(timeout=180)
                if isinstance(event, Exception):
                    raise event
                if outputs := arrays(event):
                    yield outputs
                if event.get_response().parameters["triton_final_response"].bool_param:
                    return
        finally:
            client.stop_stream(cancel_requests=True)


def stream_http(server, model, body):
    url = f"{server.http_url}/v2/models/{model}/generate_stream"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, json.dumps(body).encode(), timeout=180) as response:
        for line in response:
            if line.startswith(b"data: "):
                yield json.loads(line[6:])


def is_working(server):
    """Whether the server's models use the CPU."""

    def cpu_seconds():
        return sum(sum(p.cpu_times()[:2]) for p in psutil.Process(server.pid).children())

    before = cpu_seconds()
    time.sleep(0.7)
    return cpu_seconds() - before > 0.035


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
