import contextvars
import copy
import itertools
import json
import logging
import pickle
import time

import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from client.driving import eventually, executions
from torch.utils.data import DataLoader, TensorDataset

import fastnn_client
from fastnn_client import FastNNClient, FastNNError, InputError, ServerError, TensorSpec

X = torch.tensor([[1, 2], [3, 4]], dtype=torch.int32)


def test_the_spec_is_equal_over_both_protocols(zoo):
    for model in ("dtypes", "rows", "mixed", "flat", "ticker", "accumulator"):
        over_http, over_grpc = (FastNNClient(u, model).spec for u in (zoo.http_url, zoo.grpc_url))
        assert over_http == over_grpc
        assert hash(over_http) == hash(over_grpc)
        assert (over_http.decoupled, over_http.stateful) == (
            model == "ticker",
            model == "accumulator",
        )
    spec = FastNNClient(zoo.grpc_url, "mixed").spec
    assert spec.inputs[0] == TensorSpec("first", "INT32", (-1, 1), optional=True)
    assert spec.max_batch_size == 4
    assert FastNNClient(zoo.grpc_url, "rows").spec.instances == 3


def test_a_bare_address_finds_its_protocol(connect, zoo):
    client = connect(connect.url(zoo).partition("://")[2], "rows", "1")
    assert torch.equal(client.request((X,)).x_out, X)
    assert client.client_type == connect.protocol


def test_fastnn_attributes_and_results_have_tritonclient_types(url):
    protocol, _, address = url.partition("://")
    package = getattr(tritonclient, protocol)
    with FastNNClient(address, "rows", "1", protocol, False) as client:
        assert (client.url, client.model_name, client.model_version) == (address, "rows", "1")
        assert client.client_pkg is package
        assert client.model_metadata == client.triton_client.get_model_metadata("rows", "1")
        assert client.model_config == client.triton_client.get_model_config("rows", "1")

        by_hand = package.InferInput("x", [2, 2], "INT32").set_data_from_numpy(X.numpy())
        theirs = client.triton_client.infer("rows", [by_hand])
        ours = getattr(client, f"request_{protocol}")((X,))
        assert ours.get_response() == theirs.get_response()
        assert ours.get_output("rows") == theirs.get_output("rows")
        np.testing.assert_array_equal(ours.as_numpy("x_out"), theirs.as_numpy("x_out"), strict=True)
        assert ours.as_numpy("none") is ours.get_output("none") is None
        with pytest.raises(InputError, match="call request"):
            (client.request_grpc if protocol == "http" else client.request_http)((X,))


def test_json_mode_really_sends_json(zoo):
    out = FastNNClient(zoo.http_url, "rows").request(X, binary_data=False)
    assert out.get_output("x_out")["data"] == [1, 2, 3, 4]


def test_outputs_are_a_read_only_mapping_that_pickles(url):
    out = FastNNClient(url, "rows", output_names={"keys": "rows"}).request(X)
    assert list(out.keys()) == ["x_out", "keys"]
    with pytest.raises(TypeError):
        out["x_out"] = X
    with pytest.raises(AttributeError, match="the outputs are x_out, keys"):
        _ = out.logits
    for twin in (pickle.loads(pickle.dumps(out)), copy.deepcopy(out)):
        assert torch.equal(twin.x_out, X)
        assert (twin.model_version, twin.get_response()) == ("1", out.get_response())


def test_a_pickle_holds_each_output_once(url):
    values = {"FP32": torch.rand(50_000), "BF16": torch.rand(50_000).bfloat16(), "BYTES": ["a"]}
    client = FastNNClient(url, "dtypes", output_names={"single": "FP32_out"})
    out = client.request(values, outputs=["single", "BF16_out", "BYTES_out"])
    saved = pickle.dumps(out)
    assert len(saved) < 1.1 * 50_000 * (4 + 2)
    assert pickle.loads(pickle.dumps(pickle.loads(saved))).get_response() == out.get_response()


def test_naming_a_cuda_device_does_not_start_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    FastNNClient(device="cuda:1")  # starting it would fail where there is no such device
    with pytest.raises(InputError, match="torch sees 2 CUDA devices"):
        FastNNClient(device="cuda:2")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_outputs_are_safe_on_a_side_stream(url):
    client, sums = FastNNClient(url, "rows", device="cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # the sums wait, while later replies look for memory
        for out in client.map(torch.full((4, 1000), n) for n in range(50)):
            sums.append(out.x_out.sum())
    torch.cuda.synchronize()
    assert [int(total) for total in sums] == [4000 * n for n in range(50)]


def test_outputs_go_to_the_device(connect, zoo):
    assert connect(zoo, "rows", device="meta").request(X).x_out.is_meta


def test_parameters_reach_the_model(connect, zoo):
    parameters = {"text": "é", "count": -3, "flag": True, "share": 0.25}
    out = connect(zoo, "flat").request(X, parameters=parameters)
    assert json.loads(out.parameters[0]).items() >= parameters.items()


def test_map_is_ordered_lazy_and_bounded(connect, zoo):
    pulled = []

    def batches():
        buffer = torch.zeros(1, 2, dtype=torch.int32)  # refilled, as some loaders do
        for index in itertools.count():
            pulled.append(index)
            yield buffer.copy_(torch.tensor([[index, -30 if index % 3 == 0 else 0]]))

    results = connect(zoo, "rows").map(batches(), concurrency=3)
    assert not pulled
    assert [int(next(results).x_out[0, 0]) for _ in range(10)] == list(range(10))
    time.sleep(0.1)
    assert len(pulled) == 13


def test_map_runs_requests_together(connect, zoo, tmp_path):
    journal = tmp_path / "journal"
    plan = {"count": 1, "together": 3, "journal": str(journal)}
    assert len(list(connect(zoo, "ticker").map([1, 2, 3], concurrency=3, parameters=plan))) == 3
    assert journal.read_text().split() == ["started"] * 3 + ["ended"] * 3


def test_every_way_of_sending_carries_the_callers_context(url):
    tenant, seen = contextvars.ContextVar("tenant", default="nobody"), []
    with FastNNClient(url, "rows", headers=lambda: seen.append(tenant.get()) or {}) as client:
        for name in ("alice", "bob"):  # the second finds the threads of the first
            tenant.set(name)
            seen.clear()
            client.request(torch.ones(9, 1))
            client.submit(X).result()
            list(client.map([X, X]))
            assert set(seen) == {name}


def test_map_takes_a_dataloader(connect, zoo):
    x = torch.arange(46).reshape(23, 2)
    results = connect(zoo, "rows").map(DataLoader(TensorDataset(x), batch_size=6))
    assert torch.cat([out.x_out for out in results]).tolist() == x.tolist()


def test_a_failed_batch_is_named_and_not_retried(connect, zoo):
    client = connect(zoo, "rows")
    before = executions(client)
    results = client.map([X, X + 1, X * 666], concurrency=2)
    assert [next(results).x_out.tolist() for _ in range(2)] == [X.tolist(), (X + 1).tolist()]
    with pytest.raises(ServerError, match="batch 2: .*unlucky 666") as caught:
        next(results)
    assert type(caught.value) is ServerError
    eventually(lambda: executions(client) == before + 3)


def test_a_loader_that_fails_loses_no_earlier_result(connect, zoo):
    def batches():
        yield from (X, X)
        raise KeyError("broken loader")

    seen = []
    with pytest.raises(KeyError, match="broken loader"):
        seen.extend(connect(zoo, "rows").map(batches()))
    assert len(seen) == 2


def test_the_server_reports_health_and_models(connect, zoo):
    server = connect(zoo, "no such model").server
    assert (server.is_live(), server.is_ready(), server.is_ready("rows")) == (True, True, True)
    assert not server.is_ready("no such model")
    assert {"name": "rows", "version": "1", "state": "READY", "reason": ""} in server.models()
    server.wait_until_ready("rows")
    with pytest.raises(fastnn_client.RequestTimeout, match="'absent' was not ready"):
        server.wait_until_ready("absent", timeout=0.3)


def test_a_closed_client_says_so(connect, zoo):
    with connect(zoo, "rows") as client:
        client.request(X)
    with pytest.raises(FastNNError, match="closed"):
        client.request(X)


def test_verbose_logs_each_request_of_that_client_alone(url, caplog, capsys):
    FastNNClient(url, "rows", verbose=True).request(X)
    FastNNClient(url, "rows").request(X)
    (record,) = [r for r in caplog.records if r.name.startswith("fastnn_client")]
    assert record.levelno == logging.DEBUG
    assert "x INT32 [2, 2]" in record.getMessage()
    assert not capsys.readouterr().out


def test_as_module_stands_in_for_a_model(url):
    model = FastNNClient(url, "mixed").as_module().eval().to("cpu")
    assert isinstance(model, torch.nn.Module)
    with torch.no_grad():
        assert model(ids=X, text="a", labels=X, return_dict=True).ids_out.tolist() == X.tolist()
        assert model(7, X, text="a").first_out.tolist() == [[7], [7]]
    assert next(model.to("meta").parameters()).is_meta
    assert model({"ids": X, "text": "a"}).ids_out.is_meta


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"url": "ftp://localhost"}, "scheme"),
        ({"url": "localhost:port"}, "not host:port"),
        ({"url": []}, "empty"),
        ({"url": "http://me:hunter2@localhost"}, "credentials"),
        ({"url": "http://localhost", "client_type": "grpc"}, "contradicts"),
        ({"url": "http://localhost", "tls": True}, "write https://"),
        ({"client_type": "rest"}, "'http' or 'grpc'"),
        ({"model_name": "../other"}, "model's name"),
        ({"model_name": "a\r\nb"}, "model's name"),
        ({"model_version": "1/../2"}, "whole number"),
        ({"timeout": None}, "finite"),
        ({"timeout": float("inf")}, "finite"),
        ({"retries": -1}, "at least 0"),
        ({"headers": {"token": "hunter2\r\nx: y"}}, "one line"),
        ({"headers": {"a b": "c"}}, "header's name"),
        ({"headers": {"triton_grpc_error": "true"}}, "cannot be set"),
        ({"shared_memory": "gpu"}, 'False or "cuda"'),
        ({"device": "abacus"}, "device 'abacus'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message) as caught:
        FastNNClient(**arguments)
    assert "hunter2" not in str(caught.value)


def test_bad_options_are_refused(url):
    client = FastNNClient(url, "rows")
    for parameters in ({"sequence_id": 1}, {"triton_x": 1}, {"a": [1]}, {"a": 2**63}):
        with pytest.raises(InputError, match="parameter"):
            client.request(X, parameters=parameters)
    with pytest.raises(TypeError, match="timeot"):
        client.request(X, timeot=1)
    with pytest.raises(InputError, match="concurrency"):
        client.map([X], concurrency=0)
    with pytest.raises(InputError, match="single dict"):
        client.map({"x": X})


def test_errors_pickle_and_keep_their_builtin_bases():
    kinds = [getattr(fastnn_client, name) for name in fastnn_client.__all__]
    errors = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, FastNNError)]
    assert len(errors) == 12
    for kind in errors:
        twin = pickle.loads(pickle.dumps(kind("why")))
        assert (type(twin), str(twin)) == (kind, "why")
    assert issubclass(InputError, ValueError)
    assert issubclass(fastnn_client.RequestTimeout, TimeoutError)
