"""Outputs by their file's name, resuming, a second model, and tasks of the user's own."""

import gzip
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

FORMAT_1 = Path(__file__).with_name("predictions-format-1.jsonl")


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def predict(fastnn, server):
    rows = (f"{n},{'very ' * (n % 5)}good film,x{n}\n" for n in range(40))
    Path("a.csv").write_text("id,text,score\n" + "".join(rows))
    return lambda model, *more: fastnn(
        "predict", "a.csv", "-m", model, "-u", server.grpc_url, *more
    )


def test_each_format_holds_the_same_predictions(predict):
    expected = [json.loads(line)["embedding"] for line in predict("embedder").out.splitlines()]
    for name in ("v.npy", "v.parquet", "v.jsonl.gz"):
        assert predict("embedder", "-o", name, "--keep", "score").code == 0
    table = pyarrow.parquet.read_table("v.parquet").to_pydict()
    unpacked = [
        json.loads(line) for line in gzip.decompress(Path("v.jsonl.gz").read_bytes()).splitlines()
    ]
    for vectors in np.load("v.npy"), table["embedding"], [line["embedding"] for line in unpacked]:
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
    kept = [f"x{n}" for n in range(40)]
    assert table["score"] == [line["score"] for line in lines("v.npy.jsonl")] == kept
    assert list(table) == ["id", "text", "embedding", "score"]
    assert not Path("v.parquet.partial.jsonl").exists()


def test_a_kept_column_never_hides_a_result(predict):
    line = json.loads(predict("classifier", "--keep", "score", "--limit", 1).out)
    assert (line["input_score"], type(line["score"])) == ("x0", float)


@pytest.mark.parametrize(("name", "cause"), [("v.csv", "as .csv"), ("v.npy", "is no array")])
def test_a_name_is_never_given_another_format(predict, name, cause):
    run = predict("tagger", "-o", name)
    assert (run.code, cause in run.err) == (1, True)
    assert not Path(name).exists()


@pytest.mark.parametrize("name", ["v.jsonl", "v.npy"])
def test_predict_resumes(predict, name):
    journal = Path(name if name == "v.jsonl" else "v.npy.jsonl")
    # Triton joins requests that are in flight together, and a CPU may round a batch differently.
    alone = "--batch-tokens", 1, "--concurrency", 1
    predict("embedder", "-o", name, *alone)
    whole, content = Path(name).read_bytes(), journal.read_bytes()
    journal.write_bytes(content[: len(content) // 2])
    assert (
        "option pooling"
        in predict("embedder", "-o", name, "--resume", "--option", "pooling=cls").failure()
    )
    assert predict("embedder", "-o", name, "--resume", *alone).code == 0
    assert (Path(name).read_bytes(), journal.read_bytes()) == (whole, content)


@pytest.mark.parametrize("name", ["p.jsonl", "p.npy", "p.parquet"])
def test_a_finished_file_may_be_resumed_with_its_own_data(predict, name):
    assert predict("embedder", "-o", name).code == 0
    finished = Path(name).read_bytes()
    assert predict("embedder", "-o", name, "--resume").code == 0
    Path("a.csv").write_text(Path("a.csv").read_text().replace("good", "bad", 1))
    assert "cannot resume" in predict("embedder", "-o", name, "--resume").failure()
    assert Path(name).read_bytes() == finished


def test_an_unfinished_run_needs_overwrite(predict):
    predict("classifier", "-o", "p.jsonl")
    Path("p.jsonl").write_text("".join(Path("p.jsonl").read_text().splitlines(True)[:7]))
    assert "--overwrite" in predict("classifier", "-o", "p.jsonl").failure()
    assert predict("classifier", "-o", "p.jsonl", "--overwrite").code == 0
    assert len(lines("p.jsonl")) == 40


def test_a_kept_column_never_hides_the_result_of_a_users_task(predict, monkeypatch):
    Path("scoring_task.py").write_text(
        "from fastnn_client.processors import Processor\n"
        "class Task(Processor):\n"
        "    def encode(self, row): return {'input_ids': [2], 'attention_mask': [1]}\n"
        "    def decode(self, outputs, rows): return {'score': 'x0'}\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    printed = predict("classifier", "--task=scoring_task:Task", "--keep=score", "--limit=2").out
    kept = [(own["score"], own["input_score"]) for own in map(json.loads, printed.splitlines())]
    assert kept == [("x0", "x0"), ("x0", "x1")]


def test_control_codes_do_not_reach_the_terminal(predict):
    Path("a.csv").write_text("\x1b[2Jone,\x1b]0;two\x07\n1,2\n")
    assert predict("classifier", "--text-column=absent").failure().isprintable()


def test_cut_texts_are_reported(predict, caplog):
    run = predict("classifier", "--option", "max_length=6")
    assert sum(json.loads(line).get("truncated", False) for line in run.out.splitlines()) == 16
    assert "16 examples in all" in caplog.text


def test_the_url_may_come_from_the_environment(fastnn, server, reviews, monkeypatch):
    monkeypatch.setenv("FASTNN_URL", server.http_url)
    run = fastnn("eval", reviews[0], "-m", "classifier", "--json", "--fail-over", "accuracy=70")
    assert (run.code, run.err.splitlines()[-1]) == (1, "error: accuracy is 75, over 70")


def test_two_models_are_refused(fastnn, reviews):
    run = fastnn("eval", reviews[0], "-m", "a", "-m", "b")
    assert (run.code, "use --against" in run.err) == (2, True)


def test_against_a_model_with_its_labels_the_other_way_round(fastnn, server, reviews):
    command = ["eval", reviews[0], "-u", server.http_url, "--json", "--fail-if-worse"]
    good = fastnn(
        *command, "-m", "classifier", "--against", "contrary:1", "--predictions", "p.jsonl"
    )
    against = json.loads(good.out)["against"]
    assert (good.code, against["metrics"]["accuracy"]) == (0, 25)
    assert (against["differences"]["accuracy"], against["fixed"], against["broken"]) == (50, 30, 10)
    assert sum(line["correct"] for line in lines("p.jsonl")) == 30
    fastnn("predict", reviews[0], "-u", server.http_url, "-m", "classifier", "-o", "plain.jsonl")
    for other in ("classifier", "p.jsonl", "plain.jsonl"):
        bad = fastnn(*command, "-m", "contrary", "--against", other)
        against = json.loads(bad.out)["against"]
        assert (bad.code, against["fixed"], against["broken"]) == (1, 10, 30)
        assert f"accuracy is worse than with {other}: -50" in bad.err


def test_prediction_lines_of_format_1_still_open(fastnn, server):
    """They serve as data, as an earlier run, and as the keys that a line still has."""
    model, old = ["-m", "classifier", "-u", server.http_url], lines(FORMAT_1)
    report = json.loads(fastnn("eval", FORMAT_1, *model, "--against", FORMAT_1, "--json").out)
    assert (report["examples"], report["against"]["metrics"]["accuracy"]) == (len(old), 100)
    new = [json.loads(line) for line in fastnn("predict", FORMAT_1, *model).out.splitlines()]
    assert [list(line) for line in new] == [list(line) for line in old]
    shutil.copy(FORMAT_1, "old.jsonl")
    resumed = fastnn("predict", FORMAT_1, *model, "-o", "old.jsonl", "--resume")
    assert "does not say which model" in resumed.failure()
    assert lines("old.jsonl") == old


OWN_TASK = """
from fastnn_client.processors import Processor

class Share:
    def __init__(self): self.seen = []
    def update(self, results, targets): self.seen += [a == b for a, b in zip(results, targets)]
    def compute(self): return 100 * sum(self.seen) / len(self.seen)

class Ids(Processor):
    def __init__(self, repeat: int = 1): self.repeat = repeat
    def encode(self, row):
        ids = [2, *[int(row["word"])] * self.repeat, 3]
        return {"ids": ids, "attention_mask": [1] * len(ids)}
    def decode(self, outputs, rows): return int(outputs[0]["out"].argmax())
    def target(self, row): return int(row["wanted"])
    def default_metrics(self): return {"share": Share()}
"""


def test_a_task_of_the_users_own(fastnn, server, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_task.py").write_text(OWN_TASK)
    Path("a.csv").write_text("word,wanted\n5,0\n6,0\n7,0\n8,0\n")
    command = ["a.csv", "-m", "bare", "-u", server.http_url, "--task", "own_task:Ids"]
    command += [
        "--input-name",
        "ids=input_ids",
        "--output-name",
        "out=logits",
        "--option",
        "repeat=2",
    ]
    said = [json.loads(line)["prediction"] for line in fastnn("predict", *command).out.splitlines()]
    report = json.loads(fastnn("eval", *command, "--json").out)
    assert (len(said), report["metrics"]) == (4, {"share": 25 * said.count(0)})
    assert report["run"]["options"] == {"repeat": 2}
