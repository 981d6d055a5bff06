import copy
import logging
import sys
import warnings
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from server_watch import watched
from serving.reference_client import infer
from serving.repositories import QUICKLY, config_of, parameters_of, record_of
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fastnn_client import (
    FastNNClient,
    FastNNError,
    InputError,
    LocalTriton,
    evaluate,
    export_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

Scores = namedtuple("Scores", "per_token best")
FORMATS = ["onnx", "torchscript"]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(20, 5), nn.Dropout(0.5)

    def forward(self, ids, attention_mask, weight):
        scores = self.drop(self.embed(ids)) * attention_mask[..., None] * weight[:, None, None]
        return Scores(scores, scores.amax((1, 2)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True)

    def forward(self, batch):
        return {"last": self.lstm(batch["steps"])[0][:, -1]}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Pool(nn.Module):
    def forward(self, x, mask=None):
        return (x if mask is None else x * mask).sum(1)


RETURNING = {
    "tuple": lambda x: (x.sum(1, keepdim=True), x.amax(1)),
    "dict": lambda x: {"a": x[:, 0]},
}


def tagger_batch(rows, width):
    mask = torch.ones(rows, width, dtype=torch.int64)
    mask[0, 2:] = 0
    return {
        "weight": torch.rand(rows),
        "attention_mask": mask,
        "ids": torch.randint(20, (rows, width)),
    }


def dims(folder):
    config = config_of(folder)
    return {port.name: list(port.dims) for port in (*config.input, *config.output)}


def trace(model, repository, example=None, **options):
    example = torch.rand(2, 4) if example is None else example
    return export_model(
        model, repository, name="m", example=example, format="torchscript", **options
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    root, tagger, recurrent = tmp_path_factory.mktemp("models"), Tagger(), Recurrent()
    example = {**tagger_batch(1, 5), "labels": torch.zeros(1)}
    for format in FORMATS:
        export_model(tagger, root, name=format, example=example, format=format)
    export_model(recurrent, root, example={"steps": torch.rand(2, 6, 3)})
    export_model(
        Function(torch.sum), root, name="total", example=torch.rand(3, 4), max_batch_size=0
    )
    for name, function in RETURNING.items():
        export_model(Function(function), root, name=name, example=torch.rand(2, 4))
    export_model(Pool(), root, example=torch.rand(2, 4))
    with watched(LocalTriton(root, **QUICKLY)) as server:
        yield root, server, tagger, recurrent


@pytest.mark.parametrize("format", FORMATS)
def test_a_module_is_served_at_other_shapes_and_left_as_it_was(exported, format):
    root, server, tagger, _ = exported
    assert tagger.training and tagger.drop.training
    assert dims(root / format) == {
        "ids": [-1],
        "attention_mask": [-1],
        "weight": [1],
        "per_token": [-1, 5],
        "best": [1],
    }
    assert [port.name for port in config_of(root / format).input] == [
        "ids",
        "attention_mask",
        "weight",
    ]
    assert config_of(root / format).HasField("dynamic_batching")
    batch = tagger_batch(7, 9)
    served = infer(server, format, {**batch, "weight": batch["weight"][:, None]})
    with torch.no_grad():
        expected = tagger.eval()(**batch)
    tagger.train()
    np.testing.assert_allclose(served["per_token"], expected.per_token, atol=1e-6)
    np.testing.assert_allclose(served["best"], expected.best[:, None], atol=1e-6)


def test_a_recurrent_module_that_takes_a_dict(exported):
    _, server, _, recurrent = exported
    batch = {"steps": torch.rand(5, 17, 3)}
    expected = recurrent(batch)["last"].detach()
    np.testing.assert_allclose(infer(server, "recurrent", batch)["last"], expected, atol=1e-5)


def test_a_module_without_a_batch_axis(exported):
    assert infer(exported[1], "total", {"x": torch.ones(5, 7)})["output"].tolist() == [35]


def test_as_module_returns_what_the_module_returned(exported):
    _, server, tagger, _ = exported
    x, batch = torch.rand(3, 4), tagger_batch(3, 4)

    def served(name, *arguments, **keywords):
        with FastNNClient(server.http_url, name) as client:
            return client.as_module()(*arguments, **keywords)

    assert type(served("tuple", x)) is tuple
    for name, function in (RETURNING | {"pool": Pool(), "total": torch.sum}).items():
        torch.testing.assert_close(served(name, x), function(x))
    per_token, _ = found = served("onnx", **batch)
    torch.testing.assert_close(
        (per_token, found.best), tuple(copy.deepcopy(tagger).eval()(**batch))
    )


def test_an_input_that_was_not_exported_is_refused_and_other_keys_are_left_out(exported):
    x = torch.rand(3, 4)
    with FastNNClient(exported[1].http_url, "pool") as client:
        torch.testing.assert_close(client.as_module()(x=x, mask=None, note=x), x.sum(1))
        for call in client.request, lambda batch: client.as_module()(**batch):
            with pytest.raises(InputError, match="without the input mask.*example="):
                call({"x": x, "mask": x})


def test_a_metric_gets_one_number_a_row_as_the_module_gave_it(exported):
    class Distance:
        def update(self, found, expected):
            self.value = float((found - expected).abs().mean())

        def compute(self):
            return self.value

    x = torch.rand(5, 4)
    with FastNNClient(exported[1].http_url, "pool") as client:
        report = evaluate(client, [(x, x.sum(1))], metrics={"distance": Distance()})
    assert report.metrics["distance"] < 1e-5


def test_a_scripted_module_exports_to_onnx(tmp_path):
    folder = export_model(
        torch.jit.script(nn.Linear(4, 2)), tmp_path, name="m", example=torch.rand(2, 4)
    )
    assert dims(folder) == {"input": [4], "output": [2]}


def test_an_operator_that_the_older_exporter_lacks_is_exported_quietly(tmp_path, capfd):
    folder = export_model(Function(torch.diff), tmp_path, example=torch.rand(2, 4), free_axes={})
    assert dims(folder) == {"x": [4], "output": [3]}
    assert not capfd.readouterr().out


def test_an_export_leaves_the_callers_warnings_and_logging_alone(tmp_path, caplog):
    def noisy(x):
        if torch.jit.is_tracing():
            warnings.warn("my own warning", stacklevel=1)
            logging.getLogger("mine").error("my own log")
        return x * bool(x.sum() == x.sum())  # the tracer warns of this

    def settings():
        levels = [logging.getLogger(name).level for name in ("", "transformers", "torch.onnx")]
        return list(warnings.filters), levels, logging.root.manager.disable, sys.stderr

    def export(name):
        export_model(Function(noisy), tmp_path, name=name, example=torch.rand(2, 4))

    export_model(nn.Linear(4, 2), tmp_path, example=torch.rand(2, 4))  # importing adds filters
    with warnings.catch_warnings(record=True) as shown, ThreadPoolExecutor(3) as threads:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # from other tests' garbage
        before = settings()
        list(threads.map(export, "abc"))
        assert settings() == before
    assert {str(one.message) for one in shown} == {"my own warning"}
    assert "my own log" in caplog.text


def test_free_axes_are_found_or_named(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    example = torch.rand(2, 3, 8, 8)
    assert dims(trace(model, tmp_path / "a", example)) == {"input": [3, -1, -1], "output": [2]}
    named = trace(model, tmp_path / "b", example, free_axes={"input": [3]}, output_names=["logits"])
    assert dims(named) == {"input": [3, 8, -1], "logits": [2]}
    with pytest.raises(InputError, match="axis 1 of input cannot be free"):
        trace(model, tmp_path / "c", example, free_axes={"input": [1]})


def test_a_size_that_the_trace_fixed_is_not_offered_as_free(tmp_path, capsys):
    model = Function(lambda x: x / int(x.shape[1]))
    assert dims(trace(model, tmp_path / "a")) == {"x": [4], "output": [4]}
    assert "only the example's" in capsys.readouterr().err
    with pytest.raises(FastNNError, match=r"shape \[3, 9\], its output differs"):
        trace(model, tmp_path / "b", free_axes={"x": [1]})


@pytest.mark.parametrize("format", FORMATS)
def test_a_branch_on_long_inputs_is_refused(tmp_path, format):
    model = Function(lambda x: x * 2 if x.shape[1] > 128 else x * 3)
    with pytest.raises(FastNNError, match=r"shape \[2, 300\]"):
        export_model(model, tmp_path, example=torch.rand(2, 4), format=format, free_axes={"x": [1]})


@pytest.mark.parametrize("format", FORMATS)
def test_a_branch_that_the_export_lost_is_refused(tmp_path, format):
    model = Function(lambda x: x * 2 if x[0, 0] > 0 else x * 3)
    with pytest.raises(FastNNError, match="could not be exported"):
        export_model(model, tmp_path, example=torch.rand(2, 4), format=format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("function", [lambda x: x - x.mean(0), torch.sum, torch.t, torch.rand_like])
@pytest.mark.parametrize("rows", [1, 4])
def test_a_module_that_mixes_rows_is_not_batched(tmp_path, function, rows):
    with pytest.raises(InputError, match="max_batch_size=0"):
        trace(Function(function), tmp_path, torch.rand(rows, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example": None}, "pass example="),
        ({"example": torch.rand(2, 5)}, "fails on the example batch"),
        ({"example": "text"}, "is a str, not a tensor"),
        ({"name": "../out"}, "cannot name a model"),
        ({"format": "tensorrt"}, "onnx or torchscript"),
        ({"task": "sentiment"}, "text-classification"),
        ({"output_names": ["a", "b"]}, "cannot name"),
        ({"output_names": ["a__1"]}, "as a position"),
        ({"free_axes": {"x": [1]}}, r"input \[2, 4\]"),
        ({"version": 0}, "from 1 up"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, options, message):
    options = {"example": torch.rand(2, 4), "format": "torchscript", **options}
    with pytest.raises(InputError, match=message):
        export_model(nn.Linear(4, 2), tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_versions_add_up_and_are_never_overwritten(tmp_path):
    folder = trace(nn.Linear(4, 2), tmp_path)
    config, first = folder / "config.pbtxt", (folder / "1/model.pt").read_bytes()
    config.write_text(config.read_text() + (mine := "# mine\ninstance_group { count: 2 }\n"))
    trace(nn.Linear(4, 2), tmp_path)
    with pytest.raises(InputError, match="never overwritten"):
        trace(nn.Linear(4, 2), tmp_path, version=1)
    with pytest.raises(InputError, match="another name"):
        trace(nn.Linear(4, 3), tmp_path)
    assert sorted(entry.name for entry in folder.iterdir()) == ["1", "2", "config.pbtxt"]
    assert (folder / "1/model.pt").read_bytes() == first != (folder / "2/model.pt").read_bytes()
    assert mine in config.read_text()


def test_the_config_describes_every_version(tmp_path):
    folder = trace(nn.Linear(4, 2), tmp_path)
    trace(nn.Linear(4, 2), tmp_path, task="embedding", version=3)
    trace(nn.Linear(4, 2), tmp_path, task="text-classification", version=2)
    assert parameters_of(folder)["fastnn_task"] == "embedding"
    tasks = [record_of(folder, version).get("task") for version in (1, 2)]
    assert tasks == [None, "text-classification"]


def test_exports_at_once_each_get_a_version_and_a_record(tmp_path):
    def export(number):
        trace(Function(lambda x: x * 0 + number), tmp_path, task=tasks[number])

    tasks = ["embedding", "text-classification", "token-classification", "question-answering"]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(export, range(4)))
    folder = tmp_path / "m"
    for version in range(1, 5):
        (output,) = torch.jit.load(folder / f"{version}/model.pt")(torch.rand(1, 4))
        own = parameters_of(folder)["fastnn_task"] if version == 4 else None
        assert tasks[int(output[0, 0])] == (own or record_of(folder, version)["task"])
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("format", FORMATS)
def test_a_type_that_the_backend_lacks_is_refused(tmp_path, format):
    with pytest.raises(
        InputError, match="output is torch.bfloat16, which Triton's .* cannot serve"
    ):
        export_model(Function(torch.Tensor.bfloat16), tmp_path, example=[[[1.0]]], format=format)


def test_a_trace_that_needs_the_cpu_says_so_in_its_config(tmp_path):
    def packed(x):
        lengths = (x[..., 0] * 0 + 1).sum(1).long().cpu()
        return pad_packed_sequence(pack_padded_sequence(x, lengths, True), True)[0]

    kinds = [
        config_of(trace(Function(f), tmp_path / f.__name__, torch.rand(2, 3, 4))).instance_group
        for f in (packed, torch.relu)
    ]
    assert ["KIND_CPU" in str(kind) for kind in kinds] == [True, False]


def test_an_interrupted_export_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupt)
    with pytest.raises(KeyboardInterrupt):
        trace(nn.Linear(4, 2), tmp_path)
    assert not list(tmp_path.iterdir())
