"""Servers that say what a test tells them to, for replies that no real Triton would send."""

import json
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.json_format import ParseDict
from tritonclient.grpc import service_pb2

TENSOR = {"name": "y", "datatype": "INT8", "shape": [-1]}
METADATA = {"inputs": [TENSOR], "outputs": [TENSOR]}
DECOUPLED = {"model_transaction_policy": {"decoupled": True}}
EVENTS = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"


def response(body, status=200, length=None, more=""):
    length = len(body) if length is None else length
    return f"HTTP/1.1 {status} X\r\nContent-Length: {length}\r\n{more}\r\n".encode() + body


def chunked(*pieces):
    body = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)
    return EVENTS + b"Transfer-Encoding: chunked\r\n\r\n" + body


class Scripted:
    """Describes any model by `metadata` and `config`, and answers each inference with `reply`.

    `received` holds the body of the last inference, and `headers` its headers.
    """

    inferences = 0

    def play(self, reply, metadata=METADATA, config=None):
        self.reply, self.metadata, self.config = reply, metadata, config or {}
        return self.url


class ScriptedHttp(Scripted):
    """`reply` is the whole response, or a list of its pieces, after which the connection closes."""

    def __init__(self):
        script = self

        class Handler(socketserver.StreamRequestHandler):
            disable_nagle_algorithm = True

            def handle(self):
                while line := self.rfile.readline():
                    lines = iter(self.rfile.readline, b"\r\n")
                    headers = dict(one.decode().strip().split(": ", 1) for one in lines)
                    body = self.rfile.read(int(headers.get("Content-Length", 0)))
                    if line.startswith(b"POST"):
                        script.received, script.headers = body, headers
                        script.inferences += 1
                        is_cut = isinstance(script.reply, list)
                        for piece in script.reply if is_cut else [script.reply]:
                            self.wfile.write(piece)
                            time.sleep(0.001 * is_cut)  # so that each is read by itself
                        return
                    document = script.config if b"/config" in line else script.metadata
                    self.wfile.write(response(json.dumps(document).encode()))

        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
        server.daemon_threads, server.handle_error = True, lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.url = f"http://127.0.0.1:{server.server_address[1]}"
        self.close = lambda: (server.shutdown(), server.server_close())


class ScriptedGrpc(Scripted):
    """`reply` is one message, or a failure's code, details and trailing metadata."""

    def __init__(self):
        answer = self._answer

        class Handler(grpc.GenericRpcHandler):
            def service(self, details):
                method = details.method.rpartition("/")[2]
                return grpc.unary_stream_rpc_method_handler(
                    lambda request, context: iter([answer(method, request, context)])
                )

        server = grpc.server(ThreadPoolExecutor(2), [Handler()])
        self.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        self.close = lambda: server.stop(None).wait()

    def _answer(self, method, request, context):
        if not method.endswith("Infer"):
            known = {"ModelMetadata": self.metadata, "ModelConfig": {"config": self.config}}
            message = getattr(service_pb2, f"{method}Response")()
            return ParseDict(known.get(method, {}), message).SerializeToString()
        self.received = request
        if isinstance(self.reply, tuple):
            code, details, trailers = self.reply
            context.set_trailing_metadata(list(trailers.items()))
            context.abort(grpc.StatusCode[code], details)
        return self.reply
