"""TLS and authentication, against Triton's own gRPC TLS and a real nginx."""

import asyncio
import http.server
import logging
import os
import shutil
import socket
import subprocess
import threading

import pytest
import torch
import trustme
from client.driving import eventually
from client.scripted import DECOUPLED, response
from client.zoo import write_rows, write_ticker
from server_watch import watched
from tritonclient.grpc import service_pb2

from fastnn_client import (
    TLS,
    AccessDenied,
    AsyncFastNNClient,
    ConnectError,
    FastNNClient,
    InputError,
    InvalidRequest,
    LocalTriton,
    ProtocolError,
    ServerError,
)

SECRET = "hunter2-hunter2"
KEY = {"triton-grpc-protocol-key": SECRET, "key": SECRET}
NGINX = """
daemon off; master_process off; pid {home}/pid; error_log {home}/log;
events {{}}
http {{
  access_log off; client_max_body_size 1m; proxy_http_version 1.1; proxy_buffering off;
  client_body_temp_path {home}/a; proxy_temp_path {home}/b; fastcgi_temp_path {home}/c;
  uwsgi_temp_path {home}/d; scgi_temp_path {home}/e;
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_certificate {home}/server.pem; ssl_certificate_key {home}/server.pem;
    ssl_client_certificate {home}/ca.pem; ssl_verify_client on;
    location /team/triton/ {{ proxy_pass {upstream}/; }}
    location /chunked/ {{ proxy_pass {upstream}/; sub_filter nothing nothing; sub_filter_types *; }}
    location /rude/ {{ return 401 "who is $http_key?"; }}
  }}
}}
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, hosts in {"server": ("127.0.0.1", "triton.test"), "client": ("client.test",)}.items():
        authority.issue_cert(*hosts).private_key_and_cert_chain_pem.write_to_path(
            folder / f"{name}.pem"
        )
    return folder


@pytest.fixture(scope="module")
def tls(home):
    return TLS(ca=home / "ca.pem", cert=home / "client.pem")


@pytest.fixture(scope="module")
def guarded(home):
    """A server that wants a client certificate and a key, and shows its config to nobody."""
    write_rows(home / "models")
    write_ticker(home / "models")
    flags = [
        "--disable-auto-complete-config",
        "--grpc-use-ssl-mutual=1",
        "--grpc-use-ssl=1",
        f"--grpc-root-cert={home}/ca.pem",
        f"--grpc-server-cert={home}/server.pem",
        f"--grpc-server-key={home}/server.pem",
    ]
    for flag in ("--grpc-restricted-protocol", "--http-restricted-api"):
        flags += [f"{flag}=inference:key={SECRET}", f"{flag}=model-config:admin=unknown"]
    with watched(LocalTriton(home / "models", server_args=flags)) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(home, guarded):
    nginx = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if nginx is None:
        pytest.skip("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (home / "nginx.conf").write_text(NGINX.format(home=home, port=port, upstream=guarded.http_url))
    with subprocess.Popen([nginx, "-e", home / "log", "-c", home / "nginx.conf"]) as process:
        try:
            eventually((home / "pid").exists)
            yield f"https://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.fixture
def secure_url(request, connect, guarded):
    if connect.protocol == "grpc":
        return guarded.grpc_url.replace("://", "s://")
    return request.getfixturevalue("proxy") + "/team/triton/"


def test_a_private_ca_a_client_certificate_and_a_key(connect, secure_url, tls):
    x = torch.arange(1000, 201_000).reshape(2, -1)
    for url in (secure_url, secure_url.partition("://")[2]):
        client = connect(url, "rows", tls=tls, headers=KEY)
        assert client.request(x).x_out.tolist() == x.tolist()
        assert client.client_type == connect.protocol


def test_certificates_are_verified(connect, secure_url, tls):
    def named(name):
        return TLS(tls.ca, tls.cert, server_name=name)

    assert connect(secure_url, "rows", tls=named("triton.test")).describe().name == "rows"
    for wrong in (None, named("other.test")):
        with pytest.raises(ConnectError, match="(?i)certificate|hostname"):
            connect(secure_url, "rows", tls=wrong).describe()
    with pytest.raises((ConnectError, InvalidRequest)):  # nginx says it with a 400
        connect(secure_url, "rows", tls=TLS(ca=tls.ca)).describe()
    with pytest.raises(ConnectError, match="asks for TLS"):
        connect(secure_url.replace("s://", "://"), "rows").describe()
    with pytest.raises(InputError, match="absent.pem"):
        connect(secure_url, "rows", tls=TLS(ca="absent.pem")).describe()


def test_a_header_function_is_called_for_each_request(connect, secure_url, tls, caplog):
    caplog.set_level(logging.DEBUG, "fastnn_client")
    tokens = [KEY]
    client = connect(secure_url, "rows", verbose=True, tls=tls, headers=lambda: tokens[-1])
    assert int(client.request([[[1]]]).x_out) == 1
    tokens.append(dict.fromkeys(KEY, f"expired-{SECRET}"))
    with pytest.raises(AccessDenied) as caught:
        client.request([[[1]]])
    tokens.append(KEY)
    assert int(client.request([[[2]]]).x_out) == 2
    shown = [str(caught.value), caplog.text, repr(FastNNClient(headers=KEY))]
    assert SECRET not in "".join(shown)


def test_without_the_config_the_metadata_is_enough(connect, secure_url, tls):
    rows, ticker = (connect(secure_url, name, tls=tls, headers=KEY) for name in ("rows", "ticker"))
    assert rows.request({"x": [[1], [2]], "labels": 0}).x_out.tolist() == [[1], [2]]
    assert (rows.spec.max_batch_size, rows.model_config) == (None, None)
    with pytest.raises(InvalidRequest, match="batch-size"):  # nothing proves a batch axis to split
        rows.request(torch.ones(5, 1))
    with pytest.raises(InputError, match="no rows"):
        rows.request(torch.ones(0, 0))

    options = {"outputs": ["tick"], "parameters": {"count": 1}}
    assert ticker.request([[[4]]], **options).tick.tolist() == [[4]]
    with pytest.raises(ServerError, match="batch-size"):  # refused before it runs
        list(ticker.stream(torch.ones(5, 1), **options))
    assert [int(chunk.tick) for chunk in ticker.stream([[[1]]], outputs=["tick"])] == [1, 2, 3]


def test_triton_client_has_the_same_tls(proxy, guarded, tls):
    for url in (proxy + "/team/triton", guarded.grpc_url.replace("://", "s://")):
        with FastNNClient(url, "rows", tls=tls) as client:
            assert client.triton_client.is_model_ready("rows")


@pytest.mark.parametrize("style", ["sync", "async"])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_triton_client_expects_the_same_server_name(proxy, guarded, tls, protocol, style):
    url = proxy + "/team/triton" if protocol == "http" else guarded.grpc_url.replace("://", "s://")

    async def ask_async(named):
        async with AsyncFastNNClient(url, "rows", tls=named) as client:
            return await client.triton_client.is_model_ready("rows")

    def ask(name):
        named = TLS(tls.ca, tls.cert, server_name=name)
        if style == "async":
            return asyncio.run(ask_async(named))
        with FastNNClient(url, "rows", tls=named) as client:
            return client.triton_client.is_model_ready("rows")

    assert ask("triton.test")
    with pytest.raises(Exception, match="(?i)certificate|hostname"):
        ask("other.test")


def test_what_a_real_proxy_does_to_replies(connectors, proxy, tls):
    for connect in connectors[::2]:

        def client(path, connect=connect):
            return connect(proxy + path, "rows", tls=tls, headers=KEY)

        x = torch.arange(1000, 101_000).reshape(2, -1)
        assert client("/chunked").request(x).x_out.tolist() == x.tolist()
        with pytest.raises(InvalidRequest, match="HTTP 413 with '<html>"):
            client("/team/triton").request(torch.ones(1, 2_000_000))
        with pytest.raises(ProtocolError, match="HTTP 404 with '<html>.*base path"):
            client("/wrong").request(x)
        with pytest.raises(AccessDenied, match=r"who is \*\*\*"):
            client("/rude").request(x)


@pytest.mark.parametrize("scheme", ["", "http://", "grpc://"])
@pytest.mark.parametrize(
    ("status", "words"),
    [(400, b"The plain HTTP request was sent to HTTPS port"), (308, b""), (403, b"SSL required")],
)
def test_no_header_goes_in_clear_to_a_port_that_asks_for_tls(connectors, scheme, status, words):
    heard = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(status)
            self.send_header("location", "https://127.0.0.1/")
            self.end_headers()
            self.wfile.write(words)

        def parse_request(self):
            is_sound = super().parse_request()
            heard.append(self.raw_requestline + (bytes(self.headers) if is_sound else b""))
            return is_sound

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        for connect in connectors[::2]:
            with pytest.raises(ConnectError, match="asks for TLS"):
                connect(f"{scheme}127.0.0.1:{proxy.server_port}", "m", headers=KEY).describe()
        proxy.shutdown()
    assert all(line.startswith(b"GET") and SECRET.encode() not in line for line in heard)


def test_nor_to_one_that_only_hangs_up_on_plain_text(connect, guarded):
    def headers():
        raise AssertionError("the headers were about to be sent")

    url = guarded.grpc_url.replace("grpc", connect.protocol)
    with pytest.raises(ConnectError, match="asks for TLS"):
        connect(url, "rows", headers=headers).describe()
    with pytest.raises(ConnectError, match="asks for TLS"):
        connect(url, "rows").request([[[1]]], headers=headers)


def test_a_secret_that_a_server_quotes_is_masked(scripted_http, scripted_grpc):
    in_stream = service_pb2.ModelStreamInferResponse(error_message=f"who is {SECRET}?")
    for server, reply in [
        (scripted_http, response(b"." * 290 + SECRET.encode(), 401)),  # of which 300 bytes show
        (scripted_grpc, ("UNAUTHENTICATED", f"who is {SECRET}?", {})),
        (scripted_grpc, in_stream.SerializeToString()),
    ]:
        headers = {"cookie": f"session={SECRET}; theme=dark"}
        client = FastNNClient(server.play(reply, config=DECOUPLED), "m", headers=headers)
        with client, pytest.raises(ServerError, match=r"\*\*\*") as caught:
            client.request([[1]])
        assert "hunter2" not in str(caught.value)


def test_a_calls_own_headers_are_enough_and_stay_with_it(connect, guarded):
    client = connect(guarded.http_url, "rows", headers={"key": "wrong"})
    assert int(client.request([[[1]]], headers={"Key": SECRET}).x_out) == 1
    with pytest.raises(AccessDenied):
        client.request([[[1]]])
