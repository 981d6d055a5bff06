"""An HTTP or gRPC gateway in front of a real Triton, which refuses calls on demand."""

import http.server
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc


class Gateway:
    """Passes calls on, unless `refuse(is_inference)` gives a status and a `Retry-After` or None.

    `arrivals` holds the time of each inference call, and `words` what a refusal says.
    """

    def __init__(self, url):
        self.refuse, self.arrivals = lambda is_inference: None, []
        self.words = ""
        (self._serve_grpc if url.startswith("grpc") else self._serve_http)(url)

    def _judge(self, is_inference):
        if is_inference:
            self.arrivals.append(time.monotonic())
        return self.refuse(is_inference)

    def _serve_http(self, url):
        gateway, judge = self, self._judge

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def forward(self):
                body = self.rfile.read(int(self.headers["content-length"] or 0))
                if refusal := judge(self.path.endswith(("/infer", "/generate_stream"))):
                    status, headers = refusal[0], {"Retry-After": refusal[1]}
                    body = gateway.words.encode()
                else:
                    onward = urllib.request.Request(
                        url + self.path, body or None, dict(self.headers), method=self.command
                    )
                    with urllib.request.urlopen(onward) as reply:
                        status, headers, body = 200, reply.headers, reply.read()
                self.send_response_only(status)
                for name in ("Retry-After", "Content-Type", "Inference-Header-Content-Length"):
                    if headers.get(name):
                        self.send_header(name, headers[name])
                self.send_header("Content-Length", len(body))
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_POST = forward

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.url = f"http://127.0.0.1:{server.server_port}"
        self.close = lambda: (server.shutdown(), server.server_close())

    def _serve_grpc(self, url):
        gateway = self
        judge, channel = self._judge, grpc.insecure_channel(url.partition("://")[2])

        class Handler(grpc.GenericRpcHandler):
            def service(self, details):
                def forward(request, context):
                    if refusal := judge(details.method.endswith("Infer")):
                        context.set_trailing_metadata([("retry-after", refusal[1] or "")])
                        # gRPC's own words for a proxy's HTTP status.
                        words = f"Received http2 header with status: {refusal[0]}"
                        context.abort(grpc.StatusCode.UNAVAILABLE, gateway.words or words)
                    yield from channel.unary_stream(details.method)(request)

                return grpc.unary_stream_rpc_method_handler(forward)

        server = grpc.server(ThreadPoolExecutor(8), [Handler()])
        self.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        self.close = lambda: (server.stop(None).wait(), channel.close())
