"""Hand-written repositories that name the native backends."""

import queue

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from onnx import parser, save
from server_watch import watched
from serving.reference_client import arrays, connect, infer, tensors
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from fastnn_client import FastNNError, LocalTriton

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

# Looks its input up in a table, and tells each row how many rows its forward pass had.
LOOKUP = """<ir_version: 8, opset_import: ["": 18]>
lookup (int64[N, 1] ids) => (int64[N, 1] values, int64[N, 1] rows) <int64[3] table = {10, 20, 30}> {
    values = Gather(table, ids)
    shape = Shape(ids)
    count = Size(ids)
    rows = Expand(count, shape)
}"""
ECHO = (
    '<ir_version: 8, opset_import: ["": 18]> echo (string[N] a) => (string[N] b) {b = Identity(a)}'
)
ADD = """<ir_version: 8, opset_import: ["": 18]>
add (float[N, M] a, float[N, M] b) => (float[N, M] sum) {sum = Add(a, b)}"""
GROUPING = """max_batch_size: 8
dynamic_batching { preferred_batch_size: 6 max_queue_delay_microseconds: 20000000 }"""
FORMAT_1 = 'parameters { key: "fastnn_format" value { string_value: "1" } }'  # may be BF16


class Lookup(torch.nn.Module):
    def forward(self, ids):
        return torch.tensor([10, 20, 30])[ids], torch.full_like(ids, ids.shape[0])


class Arithmetic(torch.nn.Module):
    def forward(self, a, b):
        return a - b, (a * b).t()


class Scaled(torch.nn.Module):
    def forward(self, a, factor: int = 2):
        return a * factor


class FromDict(torch.nn.Module):
    def forward(self, batch: dict[str, torch.Tensor]):
        return batch["a"] - batch["b"]


def write(repository, name, model, inputs, outputs, datatype, dims, settings=""):
    (version := repository / name / "1").mkdir(parents=True)
    if isinstance(model, str):
        save(parser.parse_model(model), version / "model.onnx")
        lines = ['backend: "onnxruntime"']
    else:
        torch.jit.save(torch.jit.script(model), version / "model.pt")
        lines = ['platform: "pytorch_libtorch"']
    for kind, names in (("input", inputs), ("output", outputs)):
        lines += [
            f'{kind} {{ name: "{n}" data_type: TYPE_{datatype} dims: {dims} }}'
            for n in names.split()
        ]
    (repository / name / "config.pbtxt").write_text("\n".join([*lines, settings]))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(root):
    write(root, "onnx", LOOKUP, "ids", "values rows", "INT64", [1], GROUPING)
    write(root, "torch", Lookup(), "ids", "values rows", "INT64", [1], GROUPING)
    write(root, "echo", ECHO, "a", "b", "STRING", [-1])
    write(root, "by_name", Arithmetic(), "b a", "product__1 difference__0", "FP32", [2, 2])
    write(
        root, "by_index", Arithmetic(), "y__1 x__0", "difference product", "BF16", [2, 2], FORMAT_1
    )
    write(root, "by_key", FromDict(), "b a", "difference", "FP32", [2, 2])
    write(root, "bare", LOOKUP, "", "", "", [])
    (root / "bare/config.pbtxt").unlink()
    with watched(LocalTriton(root)) as server:
        yield server


def send_together(server, model, requests):
    answers = [queue.Queue() for _ in requests]
    with connect(server) as client:
        for ids, answer in zip(requests, answers, strict=True):
            client.async_infer(
                model,
                tensors({"ids": np.array(ids)[:, None]}),
                lambda result, error, answer=answer: answer.put(error or arrays(result)),
            )
        return [answer.get(timeout=60) for answer in answers]


@pytest.mark.parametrize("model", ["onnx", "torch"])
def test_grouped_requests_run_as_one_forward_pass(server, model):
    answers = send_together(server, model, [[0], [2, 1], [1, 1, 0]])
    assert [a["values"].ravel().tolist() for a in answers] == [[10], [30, 20], [20, 20, 10]]
    assert [a["rows"].ravel().tolist() for a in answers] == [[6], [6, 6], [6, 6, 6]]


@pytest.mark.parametrize("model", ["onnx", "torch"])
def test_a_bad_request_fails_alone(server, model):
    first, bad, last = send_together(server, model, [[0], [2, 99], [1, 1, 0]])
    assert "99" in bad.message()
    assert first["values"].ravel().tolist() == [10]
    assert last["values"].ravel().tolist() == [20, 20, 10]


def test_an_onnx_model_needs_no_config(server):
    assert infer(server, "bare", {"ids": [[2], [0]]})["values"].tolist() == [[30], [10]]


def test_onnx_strings_stay_exact(server):
    texts = np.array([b"plain", "naïve 🐈".encode(), b""], dtype=object)
    assert infer(server, "echo", {"a": texts})["b"].tolist() == texts.tolist()


def test_torchscript_follows_the_native_naming_rules(server):
    a, b = np.float32([[1, 2], [3, 4]]), np.float32([[5, 7], [9, 11]])
    named = infer(server, "by_name", {"a": a, "b": b})
    assert named["difference__0"].tolist() == (a - b).tolist()
    assert named["product__1"].tolist() == (a * b).T.tolist()
    assert infer(server, "by_key", {"a": a, "b": b})["difference"].tolist() == (a - b).tolist()

    inputs = [triton.InferInput(name, [2, 2], "BF16") for name in ("x__0", "y__1")]
    dtype = triton_to_np_dtype("BF16")
    with connect(server) as client:
        filled = [
            t.set_data_from_numpy(x.astype(dtype)) for t, x in zip(inputs, (a, b), strict=True)
        ]
        indexed = arrays(client.infer("by_index", filled))
    assert indexed["difference"].tolist() == (a - b).tolist()
    assert indexed["product"].tolist() == (a * b).T.tolist()


def test_a_config_that_does_not_match_its_model_fails_to_load(tmp_path):
    write(tmp_path, "onnx", LOOKUP, "tokens", "values", "INT64", [1])
    with pytest.raises(FastNNError, match=r"inputs \['tokens'\], but the model has \['ids'\]"):
        LocalTriton(tmp_path).start()


@pytest.mark.parametrize(
    ("model", "arguments", "errors"),
    [
        (
            ADD,
            (
                "a",
                "sum",
                "FP64",
                [3],
                'max_batch_size: 2 input { name: "b" optional: true '
                "data_type: TYPE_FP32 dims: [-1, 3] }",
            ),
            [
                "requires the inputs ['a'], but the model has ['a', 'b']",
                "batches cannot have optional inputs",
                "input a is TYPE_FP64 in the config, but TYPE_FP32 in the model",
                "input b has the shape [-1, -1, 3] in the config, but [-1, -1] in the model",
                "output sum has the shape [-1, 3] in the config, but [-1, -1] in the model",
            ],
        ),
        (
            Scaled(),
            ("a", "scaled", "BF16", [3]),
            ["factor is int, and not a tensor", "takes ['a', 'factor']", "scaled is TYPE_BF16"],
        ),
    ],
    ids=["onnx", "torchscript"],
)
def test_what_the_native_backend_refuses_is_refused(root, server, model, arguments, errors):
    write(root, name := f"refused{len(errors)}", model, *arguments)
    with connect(server) as client, pytest.raises(InferenceServerException) as refusal:
        client.load_model(name)
    assert [error for error in errors if error not in str(refusal.value)] == []
    assert "input a has the shape" not in str(refusal.value)  # a config may fix a free input
