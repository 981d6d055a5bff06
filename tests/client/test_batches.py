import dataclasses
from collections import UserDict, namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from client.driving import executions
from client.internals import override
from client.zoo import DATATYPES

from fastnn_client import FastNNClient, InputError, RequestTimeout, ServerError

IDS = [[1, 2, 3], [4, 5, 6]]
Positional = namedtuple("Positional", "first ids middle text")


@dataclasses.dataclass
class Named:
    text: list
    ids: torch.Tensor
    labels: object = None


def extremes(datatype):
    dtype = getattr(torch, datatype.lower().replace("fp", "float").replace("bf", "bfloat"))
    if dtype == torch.bool:
        return torch.tensor([True, False])
    if not dtype.is_floating_point:
        return torch.tensor([torch.iinfo(dtype).min, 1, torch.iinfo(dtype).max], dtype=dtype)
    info = torch.finfo(dtype)
    values = [float("nan"), float("inf"), -float("inf"), -0.0, info.max, info.tiny / 2, 0.1]
    return torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize(
    "batch",
    [
        {"text": ["a", "b"], "ids": torch.tensor(IDS)},
        {"ids": np.array(IDS, np.int16), "text": np.array([["a"], ["b"]]), "labels": [0, 1]},
        UserDict(ids=IDS, text=(b"a", bytearray(b"b")), attention_mask=torch.ones(2, 3)),
        (None, torch.tensor(IDS), None, ["a", "b"]),
        [None, IDS, None, [["a"], ["b"]], None],
        Positional(None, IDS, None, ["a", "b"]),
        Named(["a", "b"], torch.tensor(IDS)),
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_every_container_binds(connect, zoo, batch):
    out = connect(zoo, "mixed").request(batch)
    assert list(out) == ["ids_out", "text_out"]
    assert out.ids_out.tolist() == IDS
    assert out["text_out"].tolist() == [[b"a"], [b"b"]]


def test_a_data_frame_is_bound_by_its_columns(connect, zoo):
    frame = pd.DataFrame({"label": [0, 1], "text": ["a", "b"], "ids": IDS}, index=[7, 3])
    client = connect(zoo, "mixed")
    for out in (client.request(frame), *client.map([frame])):
        assert (out.ids_out.tolist(), out.text_out.tolist()) == (IDS, [[b"a"], [b"b"]])
    assert client.request(frame.assign(ids=[5, 6])).ids_out.tolist() == [[5], [6]]
    with pytest.raises(InputError, match="no value for ids.*the keys label, text"):
        client.request(frame.drop(columns="ids"))
    features = pd.DataFrame(IDS, columns=["a", "b", "c"])  # none of them names the one input
    assert connect(zoo, "rows").request(features).x_out.tolist() == IDS


@pytest.mark.parametrize("given", ["first", "middle", "last"])
def test_optional_inputs_keep_their_names(connect, zoo, given):
    value = [[7, 8, 9]] if given == "last" else [[7]]
    out = connect(zoo, "mixed").request({"ids": [[1]], "text": ["a"], given: value})
    assert set(out) == {"ids_out", "text_out", f"{given}_out"}
    assert out[f"{given}_out"].tolist() == value


GOOD = {"ids": IDS, "text": ["a", "b"]}
REFUSED = [
    ({"ids": IDS}, r"no value for text.*takes first \(INT32"),
    ((1, 2, 3, 4, 5, 6), r"got 6 values.*takes first.*as \[rows\]"),
    ({"tokens": IDS, "attention_mask": [[1, 0]]}, "no value for ids.*input_names.*--input-name"),
    ((None, IDS), "no value for text"),
    *[
        (GOOD | {typo: 1}, "did you mean 'middle'")
        for typo in ("Middle", "midle", "middles", "muddle", "midlde")
    ],
    (GOOD | {"attention_mask": [[1, 1, 0], [1, 1, 1]]}, "attention_mask has zeros"),
    (GOOD | {"first": 2**31}, "'?first.*2147483648 does not fit INT32"),
    (GOOD | {"first": 1.5}, "1.5 is not a whole number"),
    (GOOD | {"middle": 2**24 + 1}, "cannot be held exactly by FP32"),
    (GOOD | {"middle": [0.5, 2**24 + 1]}, "cannot be held exactly by FP32"),
    (GOOD | {"middle": 1e39}, "too large for FP32"),
    (GOOD | {"middle": "1"}, "expected numbers, got str"),
    (GOOD | {"middle": torch.ones(2, dtype=torch.cfloat)}, "expected real numbers"),
    (GOOD | {"text": ["a", None]}, "expected str or bytes, got NoneType"),
    (GOOD | {"text": [1, 2]}, "expected str or bytes, got int"),
    (GOOD | {"text": ["a"]}, "ids has 2, text has 1"),
    (GOOD | {"last": torch.ones(2, 4)}, r"shape \[-1, 3\], got \[2, 4\]"),
    (GOOD | {"ids": [[1, 2], [3]]}, "differ in length.*processors"),
    (GOOD | {"ids": [torch.ones(2), torch.ones(3)]}, "differ in length.*processors"),
    (GOOD | {"ids": [torch.ones(2), torch.ones(2)]}, "default collation"),
]


def test_bad_batches_are_refused_before_sending(connect, zoo):
    client = connect(zoo, "mixed")
    before = executions(client)
    for batch, message in REFUSED:
        for binary_data in (True, False):
            with pytest.raises(InputError, match=message):
                client.request(batch, binary_data=binary_data)
    assert executions(client) == before


@pytest.mark.parametrize("mode", ["binary", "json", "shared memory"])
def test_every_datatype_comes_back_bit_for_bit(connect, zoo, mode):
    client = connect(zoo, "dtypes", shared_memory=mode == "shared memory")
    batch = {name: extremes(name) for name in DATATYPES if name != "BYTES"}
    texts = ["", "tail\0\0", "🙂 é", b"\xff\0", bytearray(b"ab"), np.bytes_(b"np"), '"\\\n']
    for _ in range(2):  # the second reply of unknown size can use shared memory
        out = client.request(batch | {"BYTES": texts}, binary_data=mode != "json")
        assert list(out) == [f"{name}_out" for name in DATATYPES]
        for name, sent in batch.items():
            assert out[f"{name}_out"].dtype == sent.dtype
            assert (
                out[f"{name}_out"].view(torch.uint8).tolist() == sent.view(torch.uint8).tolist()
            ), name
        assert out.BYTES_out.tolist() == [
            b"",
            b"tail\0\0",
            "🙂 é".encode(),
            b"\xff\0",
            b"ab",
            b"np",
            b'"\\\n',
        ]
    text_only = client.request({"BYTES": texts[:3]}, binary_data=mode != "json")
    assert text_only.BYTES_out.tolist() == [text.encode() for text in texts[:3]]


def test_safe_casts(connect, zoo):
    thirds = torch.tensor([1 / 3, 2 / 3], dtype=torch.float64)
    batch = {
        "INT32": torch.tensor([-5, 2**31 - 1]),
        "INT8": [True, False],
        "UINT64": [2**64 - 1, 0],
    }
    out = connect(zoo, "dtypes").request(batch | dict.fromkeys(["FP16", "BF16", "FP32"], thirds))
    assert out.INT32_out.tolist() == [-5, 2**31 - 1]
    assert out.INT8_out.tolist() == [1, 0]
    assert out.UINT64_out.tolist() == [2**64 - 1, 0]
    for name, dtype in {"FP16": torch.half, "BF16": torch.bfloat16, "FP32": torch.float}.items():
        assert torch.equal(out[f"{name}_out"], thirds.to(dtype))
    assert out.as_numpy("BF16_out").astype("f4").tolist() == thirds.bfloat16().tolist()


def test_odd_memory_works_and_is_untouched(connect, zoo):
    client = connect(zoo, "flat")
    plain = np.arange(6, dtype="f4").reshape(3, 2)
    frozen = plain.copy()
    frozen.flags.writeable = False
    tensor = torch.tensor(plain)
    for value in (
        tensor.clone().requires_grad_(),
        tensor.T.contiguous().T,
        tensor.to_sparse(),
        torch.complex(tensor, -tensor).conj().imag,
        frozen,
        plain.astype(">f4"),
        plain[::-1].copy()[::-1],
    ):
        out = client.request(value)
        assert out.x_out.tolist() == plain.tolist()
        out.x_out.add_(1)
        assert client.request(value).x_out.tolist() == plain.tolist()


def test_missing_axes(connect, zoo):
    client = connect(zoo, "mixed")
    last_batch = client.request({"ids": [[1, 2]], "text": ["a"], "first": torch.tensor([5])})
    assert last_batch.first_out.tolist() == [[5]]
    bare = client.request({"ids": [1, 2], "text": "a", "first": [5], "last": [1, 2, 3]})
    assert (bare.ids_out.tolist(), bare.text_out.tolist()) == ([1, 2], [b"a"])
    assert bare.first_out.tolist() == [5]
    with pytest.raises(InputError, match=r"\[-1, 2\], got \[2\]"):
        connect(zoo, "flat").request(torch.ones(2))


def test_several_texts_that_become_one_row_are_warned_of_once(zoo, caplog):
    def shapes(name, *batches):
        return [client.request({name: batch})[f"{name}_out"].shape for batch in batches]

    client = FastNNClient(zoo.http_url, "texts")
    assert shapes("two", ["a", "b"]) == [(2,)]
    assert shapes("any", ["a"], [["a", "b"]], [["a"], ["b"]]) == [(1,), (1, 2), (2, 1)]
    assert not caplog.records
    assert shapes("any", ["a", "b"], ["a", "b", "c"]) == [(2,), (3,)]
    assert ["2 texts" in message for message in caplog.messages] == [True]


def test_a_scalar_is_repeated_for_each_row(connect, zoo):
    out = connect(zoo, "mixed").request({"ids": torch.ones(6, 2), "text": "hi", "middle": 0.5})
    assert out.text_out.tolist() == [[b"hi"]] * 6
    assert out.middle_out.tolist() == [[0.5]] * 6


def test_a_large_batch_is_split_and_joined_in_order(connect, zoo):
    x = torch.arange(22).reshape(11, 2)
    x[0, 0] = -100  # the first piece answers last
    out = connect(zoo, "rows").request(x)
    assert out.x_out.tolist() == x.tolist()
    assert out.rows.flatten().tolist() == [4] * 8 + [3] * 3


def test_too_many_bytes_are_split_where_there_is_a_batch_axis(connect, zoo, monkeypatch):
    client, flat = connect(zoo, "rows"), connect(zoo, "flat")
    client.describe(), flat.describe()
    override(monkeypatch, message_bytes=2**16 + 1000)
    assert client.request(torch.ones(3, 100)).rows.flatten().tolist() == [2, 2, 1]
    with pytest.raises(InputError, match="row 0 alone"):
        client.request(torch.ones(2, 300))
    with pytest.raises(InputError, match="no batch axis"):
        flat.request(torch.ones(200, 2))


def test_a_model_without_batching_gets_all_rows_at_once(connect, zoo):
    client = connect(zoo, "flat")
    before = executions(client)
    x = torch.rand(3_000_000, 2)
    assert torch.equal(client.request(x).x_out, x)
    assert executions(client) == before + 1


def test_pieces_that_cannot_be_joined_raise(connect, zoo):
    with pytest.raises(InputError, match="'rows' cannot be joined"):
        connect(zoo, "rows").request(torch.ones(6, 1), parameters={"ragged": True})


def test_zero_rows_send_nothing(connect, zoo):
    client = connect(zoo, "rows")
    before = executions(client)
    for batch in (torch.ones(0, 5), torch.ones(0, 0), {"x": []}):
        out = client.request(batch)
        assert (len(out.x_out), len(out.rows), out.rows.dtype) == (0, 0, torch.int32)
    assert executions(client) == before


def test_renaming(connect, zoo):
    names = {"input_names": {"tokens": "x"}, "output_names": {"size": "rows"}}
    client = connect(zoo, "rows", **names)
    assert list(client.request({"tokens": IDS})) == ["x_out", "size"]
    assert list(client.request({"x": IDS}, outputs=["size"])) == ["size"]
    with pytest.raises(InputError, match="given twice"):
        client.request({"tokens": IDS, "x": IDS})
    with pytest.raises(InputError, match="no output 'sizes'; it has x_out, rows"):
        client.request({"x": IDS}, outputs=["sizes"])
    with pytest.raises(InputError, match="no input 'y'"):
        connect(zoo, "rows", input_names={"tokens": "y"}).request({"tokens": IDS})
    with pytest.raises(InputError, match="one name of its own"):
        connect(zoo, "rows", output_names={"x_out": "rows"}).request({"x": IDS})


@pytest.mark.parametrize("count", [2**17 + 1, 2**18, 10_000_001])
def test_large_tensors_come_back_whole_and_fail_as_small_ones_do(connect, zoo, count):
    client, x = connect(zoo, "rows"), torch.arange(1000, 1000 + count, dtype=torch.int32)[None]
    assert client.request([x])["x_out"].equal(x)
    assert client.request([x[:, :1]])["x_out"].tolist() == [[1000]]
    with pytest.raises(RequestTimeout):
        client.request([x], timeout=0.1, parameters={"sleep": 0.3})
    x[0, -1] = 666
    with pytest.raises(ServerError, match="unlucky"):
        client.request([x])


def test_the_parameters_of_the_servers_queue_are_taken(connect, zoo):
    parameters = {"timeout": 5_000_000, "priority": 1}
    assert connect(zoo, "rows").request([[[7]]], parameters=parameters)["x_out"].item() == 7
