"""What a service needs: a call's own identity, hooks, traces, and the example that shows them."""

import asyncio
import http.server
import json
import runpy
import threading
from concurrent.futures import CancelledError
from contextlib import closing
from pathlib import Path

import pytest
import torch
from client.driving import eventually
from client.gateways import Gateway
from client.scripted import response
from client.signatures import MODELS
from client.zoo import write_model, write_rows
from server_watch import watched
from text.tiny_checkpoints import SENTIMENTS, save_checkpoint, wordpiece_tokenizer

from fastnn_client import (
    AsyncFastNNClient,
    FastNNClient,
    InputError,
    LocalTriton,
    RequestTimeout,
    ServerError,
    Unavailable,
    export_model,
)

ONE = [[[1]]]
SECRET = "hunter2-hunter2"


class Seen:
    def __init__(self):
        self.requests, self.responses = [], []
        self.hooks = {"request": [self.requests.append], "response": [self.responses.append]}

    def endings(self):
        assert len(self.requests) == len(self.responses)
        return [(event.attempt, event.error and type(event.error)) for event in self.responses]


def test_the_server_gets_the_request_id(connect, zoo):
    def ids(outputs):
        return [one.decode() for one in outputs.request_id.flat]

    client = connect(zoo, "named")
    out = client.request(ONE, request_id="a/é")
    assert (ids(out), out.get_response(as_json=True)["id"]) == (["a/é"], "a/é")
    assert ids(client.request(torch.ones(5, 1), request_id="b")) == ["b-0"] * 4 + ["b-1"]
    assert ids(client.request(ONE)) == [""]
    assert [ids(out) for out in client.map([ONE, ONE], request_id="m")] == [["m-0"], ["m-1"]]
    ticks = connect(zoo, "ticker").stream(0, request_id="c", parameters={"request_id": "c"})
    assert len(list(ticks)) == 3
    with pytest.raises(InputError, match="request_id must be a str"):
        client.request(ONE, request_id=7)


def test_a_calls_headers_join_the_clients(scripted_http):
    url = scripted_http.play(response(b'{"outputs": []}'))
    client = FastNNClient(url, "m", headers={"x-team": "search", "x-tenant": "nobody"})
    for headers, tenant in [({"X-Tenant": "alice"}, "alice"), (None, "nobody")]:
        client.submit([[1]], headers=headers).result()
        assert scripted_http.headers.items() >= {"x-team": "search", "x-tenant": tenant}.items()
    with pytest.raises(InputError, match="one line"):
        client.request([[1]], headers={"x-tenant": "a\r\nb: c"})


def test_a_headers_function_may_be_async(connect, zoo):
    async def headers():
        await asyncio.sleep(0)
        return {"token": SECRET}

    async def never():
        await asyncio.Event().wait()

    seen = Seen()
    client = connect(zoo, "rows", headers=headers, hooks=seen.hooks)
    assert client.spec.name == "rows"  # which blocks, in either client
    client.request(ONE)
    assert seen.requests[0].headers == {"token": SECRET}
    with pytest.raises(RequestTimeout):
        client.request(ONE, headers=never, timeout=0.05)


def test_hooks_see_each_attempt_and_show_no_secret(connect, zoo):
    with closing(Gateway(connect.url(zoo))) as gateway:
        seen, refusals = Seen(), [(503, None)]
        gateway.refuse = lambda is_inference: is_inference and refusals and refusals.pop()
        client = connect(gateway.url, "rows", hooks=seen.hooks, headers={"key": SECRET})
        client.request(ONE, request_id="mine")
        with pytest.raises(ServerError):
            connect(zoo, "rows", hooks=seen.hooks).request([[[666]]])
        client.request(torch.ones(5, 1), request_id="split")
    assert seen.endings() == [(1, Unavailable), (2, None), (1, ServerError), (1, None), (1, None)]
    ids = [event.request_id for event in seen.requests]
    assert (ids[:3], set(ids[3:])) == (["mine", "mine", None], {"split-0", "split-1"})
    for event in (seen.requests[0], seen.responses[0]):
        assert (event.model, event.url, event.headers) == ("rows", gateway.url, {"key": SECRET})
        assert SECRET not in f"{event} {event!r} {event.headers}"
    assert all(event.seconds > 0 for event in seen.responses)


def test_hooks_see_how_a_stream_ends(connect, zoo):
    seen = Seen()
    client = connect(zoo, "ticker", hooks=seen.hooks)
    chunks = client.stream(0)
    next(chunks)
    assert (len(seen.requests), seen.responses) == (1, [])
    list(chunks)
    with pytest.raises(ServerError):
        list(client.stream(0, parameters={"ending": "final error"}))
    with client.stream(0, parameters={"ending": "silence"}) as left:
        next(left)
    assert seen.endings() == [(1, None), (1, ServerError), (1, CancelledError)]


def test_hooks_may_be_async_and_one_that_fails_loses_no_answer(url, caplog):
    errors = []

    async def note(event):
        await asyncio.sleep(0)
        errors.append(event.error and type(event.error))

    async def main():
        hooks = {"response": [lambda event: 1 / 0, note]}
        async with AsyncFastNNClient(url, "ticker", hooks=hooks) as client:
            assert int((await client.request(5, parameters={"count": 1})).tick) == 5
            assert errors == [None]
            async with client.stream(0, parameters={"ending": "silence"}) as left:
                await anext(left)
            await asyncio.to_thread(eventually, lambda: errors == [None, CancelledError])

    asyncio.run(main())
    assert "ZeroDivisionError" in caplog.text
    for hooks in ({"requests": [print]}, {"request": print}):
        with pytest.raises(InputError, match="hooks"):
            FastNNClient(hooks=hooks)


@pytest.fixture(scope="module")
def collector():
    """Keeps the spans that Triton exports."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent = json.loads(self.rfile.read(int(self.headers["content-length"])))
            scopes = [scope for one in sent["resourceSpans"] for scope in one["scopeSpans"]]
            server.spans = [*server.spans, *(span for scope in scopes for span in scope["spans"])]
            self.send_response_only(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def traced(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("service")
    classifier = save_checkpoint(folder / "saved", "BertForSequenceClassification", SENTIMENTS)
    export_model(folder / "saved", folder / "models", name="sentiment")
    write_model(folder / "models", "llm", *MODELS["vllm"])
    write_rows(folder / "models")
    settings = [
        "mode=opentelemetry",
        "level=TIMESTAMPS",
        "rate=0",
        f"opentelemetry,url=127.0.0.1:{collector.server_port}/v1/traces",
        "opentelemetry,bsp_schedule_delay=50",
    ]
    flags = ["--disable-auto-complete-config", *(f"--trace-config={one}" for one in settings)]
    with watched(LocalTriton(folder / "models", server_args=flags)) as server:
        server.classifier = classifier
        yield server


def test_a_trace_goes_on_in_triton(connect, traced, collector):
    from opentelemetry import propagate, trace
    from opentelemetry.sdk.trace import TracerProvider

    tracer, spans = TracerProvider(shutdown_on_exit=False).get_tracer("test"), []

    def start_span(event):
        spans.append(event.state.setdefault("span", tracer.start_span(f"infer {event.model}")))
        propagate.inject(event.headers, trace.set_span_in_context(spans[-1]))

    hooks = {"request": [start_span], "response": [lambda event: event.state["span"].end()]}
    rows, llm = (connect(traced, name, hooks=hooks) for name in ("rows", "llm"))
    traces = []

    def one_has_arrived_whole():
        spans.clear()
        with tracer.start_as_current_span("caller") as caller:
            rows.request(torch.ones(5, 1))  # in two pieces
            list(llm.generate("Hi"))
        assert [s.parent.span_id for s in spans if s.end_time] == [caller.context.span_id] * 3
        traces.append({(f"{s.context.trace_id:032x}", f"{s.context.span_id:016x}") for s in spans})
        arrived = {(span["traceId"], span.get("parentSpanId")) for span in collector.spans}
        return any(map(arrived.issuperset, traces))

    eventually(one_has_arrived_whole)  # Triton 2.51 drops a few over gRPC, from any client


def test_the_example_service(traced, monkeypatch):
    from fastapi.testclient import TestClient

    monkeypatch.setenv("TRITON_URL", traced.grpc_url)
    app = runpy.run_path(str(Path(__file__).parents[2] / "examples/web_service.py"))["app"]
    texts = ["a good film", "the river flows in paris"]
    batch = wordpiece_tokenizer()(texts, padding=True, return_tensors="pt")
    scores, ids = traced.classifier(**batch).logits.softmax(-1).max(-1)
    with TestClient(app) as service:
        found = service.post("/classify", json={"texts": texts}, headers={"x-request-id": "7"})
        assert [one["label"] for one in found.json()] == [SENTIMENTS[one] for one in ids]
        assert [one["score"] for one in found.json()] == pytest.approx(scores.tolist(), abs=1e-4)
        assert service.post("/generate", json={"prompt": "Hi"}).json()["text_input"] == ["Hi"]

        not_text = b'{"prompt": "\\ud800"}'
        headers = {"content-type": "application/json"}
        assert service.post("/generate", content=not_text, headers=headers).status_code == 422
        app.state.llm = AsyncFastNNClient(traced.grpc_url, "absent")
        refused = service.post("/generate", json={"prompt": "Hi"})
        assert (refused.status_code, refused.json()) == (503, {"detail": "ModelNotFound"})
