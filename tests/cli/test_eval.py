import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from fastnn_client import LocalTriton, Report

SAMPLE = Path(__file__).parents[2] / "examples/data/questions.json"


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_over_a_url(fastnn, server, reviews, protocol):
    url = getattr(server, f"{protocol}_url")
    saving = ["--report", "r.json", "--report", "r.html", "--fail-under", "accuracy=75"]
    extras = ["--model-version", 1, "-H", "x-team: a", "--timeout", 60]
    run = fastnn(
        "eval", reviews[0], "--model", "classifier", "--url", url, "--json", *saving, *extras
    )
    report = json.loads(run.out)
    assert (run.code, report["examples"], report["metrics"]["accuracy"]) == (0, 40, 75)
    assert (report["protocol"], report["model_version"]) == (protocol, "1")
    assert tuple(report["metrics"]) == ("accuracy", "f1")
    assert Report.load("r.json").to_dict() == report
    assert "reviews.csv:41" in Path("r.html").read_text("utf-8")


def test_a_failed_gate_still_prints_and_saves(fastnn, server, reviews):
    model = ["--model", "classifier", "--url", server.http_url]
    run = fastnn("eval", reviews[0], *model, "--fail-under", "accuracy=75.1", "--report", "r.json")
    assert run.code == 1
    assert run.err.splitlines()[-1] == "error: accuracy is 75, under 75.1"
    assert run.out == f"{Report.load('r.json')}\n"


def test_limit_options_and_label_map(fastnn, server, reviews):
    Path("a.csv").write_text(reviews[0].read_text().replace("POS", "yes"))
    model = ["eval", "a.csv", "--model", "classifier", "--url", server.http_url, "--json"]
    run = fastnn(*model, "--limit", 30, "--label-map", "Yes=pos")
    assert json.loads(run.out)["metrics"]["accuracy"] == 100
    run = fastnn(*model, "--label-map", "yes=pos", "--option", "max_length=8")
    assert json.loads(run.out)["truncated"] == sum(
        len(one["text"].split()) > 6 for one in reviews[1]
    )


def test_a_config_that_records_nothing(fastnn, server, reviews, classifier):
    command = ["eval", reviews[0], "--model", "bare", "--url", server.http_url, "--json"]
    assert "--checkpoint" in fastnn(*command).failure()
    assert json.loads(fastnn(*command, "--checkpoint", classifier).out)["metrics"]["accuracy"] == 75


def test_compare(fastnn, server, reviews, classifier):
    command = ["eval", reviews[0], "--model", "classifier", "--url", server.grpc_url, "--json"]
    command += ["--fail-under", "equal_predictions=100", "--compare"]
    same = fastnn(*command, classifier)
    assert same.code == 0
    assert json.loads(same.out)["comparison"]["max_difference"] < 1e-3

    model = transformers.AutoModelForSequenceClassification.from_pretrained(classifier)
    model.classifier.bias.data[0] += 2
    model.save_pretrained(shutil.copytree(classifier, "other"))
    said = transformers.pipeline("text-classification", "other")([o["text"] for o in reviews[1]])
    equal = sum(a["label"] == b["label"] for a, b in zip(said, reviews[1], strict=True))
    assert 0 < equal < 40
    other = fastnn(*command, "./other")
    comparison = json.loads(other.out)["comparison"]
    assert (other.code, comparison["equal_predictions"]) == (1, pytest.approx(100 * equal / 40))
    assert comparison["max_difference"] == pytest.approx(2, abs=1e-3)


def test_compare_joins_an_examples_windows(fastnn, server, reviews, checkpoints):
    rows = (f"film,{one['text']} very good plot,good\n" for one in reviews[1][:25])
    Path("a.csv").write_text("question,context,answer\n" + "".join(rows))
    command = ["eval", "a.csv", "-m", "answerer", "-u", server.grpc_url, "--option=max_length=10"]
    run = fastnn(*command, "--json", "--compare", checkpoints["answerer"])
    comparison = json.loads(run.out)["comparison"]
    assert (comparison["examples"], comparison["equal_predictions"]) == (25, 100)
    assert comparison["max_difference"] < 1e-3


@pytest.mark.parametrize(
    ("model", "content", "scores"),
    [
        ("tagger", "good O\nfilm I-THING\n\nplot I-THING\n", "f1 precision recall"),
        ("embedder", "good film,bad film,1\nvery good,very good,5\n", "spearman"),
        ("answerer", "question,context,answer\nfilm,very good,good\nplot,bad,\n", "exact_match f1"),
    ],
)
def test_each_task_gives_its_scores(fastnn, server, model, content, scores):
    Path("a.txt").write_text(content)
    run = fastnn("eval", "a.txt", "--model", model, "--url", server.http_url, "--json")
    report = json.loads(run.out)
    assert (list(report["metrics"]), report["examples"]) == (scores.split(), 2)


def test_unanswerable_questions_allow_no_answer(fastnn, server):
    Path("a.csv").write_text("question,context,answer\nplot,very bad film,\n")
    command = ["eval", "a.csv", "--model", "answerer", "--url", server.http_url, "--json"]
    command += ["--option", "no_answer_threshold=-1000"]
    assert json.loads(fastnn(*command).out)["metrics"]["f1"] == 100
    assert (
        json.loads(fastnn(*command, "--option", "allow_no_answer=false").out)["metrics"]["f1"] == 0
    )


def test_an_unknown_tag_is_named_with_its_own_line(fastnn, server):
    Path("a.txt").write_text("good O\n\nvery O\nbad O\nfilm B-MOVIE\n")
    line = fastnn("eval", "a.txt", "--model", "tagger", "--url", server.http_url).failure()
    assert line.startswith("error: a.txt:5: ")
    assert "unknown label 'B-MOVIE'" in line


def test_a_wrong_model_or_task_on_the_server(fastnn, server, reviews):
    command = ["eval", reviews[0], "--url", server.http_url, "--model"]
    assert "classifier" in fastnn(*command, "clasifier").failure()
    assert (
        "is for token-classification" in fastnn(*command, "tagger", "--task", "embedding").failure()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("b.csv", "no file or folder b.csv; did you mean a.csv?"),
        ("a.csv --text-column txet", "no column is called 'txet'"),
        ("a.csv --task sentiment", "unknown task"),
        ("a.csv --fail-under acuracy=80", "no such score"),
        ("a.csv --fail-under spearman=80", "this run gives accuracy, f1"),
        ("a.csv --fail-under equal_predictions=80", "this run gives accuracy, f1"),
        ("a.csv --fail-under 80", "NAME=VALUE"),
        ("a.csv --fail-under f1=nan", "takes a number"),
        ("a.csv --fail-under f1=800", "from 0 to 100"),
        ("a.csv --fail-over wer=12", "this run gives accuracy, f1"),
        ("a.csv --fail-if-worse", "needs --against"),
        ("a.csv --resume", "needs --predictions"),
        ("a.csv --predictions p.npy", "name a .jsonl"),
        ("a.csv --predictions r.json --report r.json", "two purposes"),
        ("a.csv --against gone.jsonl", "no file gone.jsonl"),
        ("a.csv --task nowhere:Task", "cannot be imported"),
        ("a.csv --option max_lenght=8", "takes labels, problem_type"),
        ("a.csv --option max_length=long", "takes int"),
        ("a.csv --report r.pdf", ".json or .html"),
        ("a.csv --report nowhere/r.json", "no folder nowhere"),
        ("a.json --report ./a.json", "would overwrite input"),
        ("a.csv --compare ./nowhere", "no checkpoint folder"),
        ("a.csv --limit 0", "at least 1"),
        ("a.csv -H a:b", "need --url"),
        ("a.csv --model simple", "records no checkpoint and none of our tasks"),
        ("a.csv --model ./nowhere", "distilbert-squad"),
        ("a.json", "a.json:2: unknown label 'meh'"),
    ],
)
def test_mistakes_fail_before_a_server_starts(fastnn, classifier, monkeypatch, arguments, message):
    monkeypatch.setattr(LocalTriton, "start", lambda self: pytest.fail("a server was started"))
    monkeypatch.setenv("FASTNN_CACHE", str(Path("cache").absolute()))
    Path("a.csv").write_text("text,label\ngood,pos\n")
    Path("a.json").write_text('{"text": "a", "label": 0}\n{"text": "b", "label": "meh"}\n')
    model = [] if "--model" in arguments else ["--model", classifier]
    assert message in fastnn("eval", *model, *arguments.split()).failure()
    assert not list(Path("cache").rglob("model.onnx"))


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fastnn_client", "eval", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "transformers", "rich", "PIL", "grpc"}


@pytest.mark.full
def test_the_sample_with_the_bundled_model():
    command = [sys.executable, "-m", "fastnn_client", "eval", SAMPLE, "--model", "distilbert-squad"]
    run = subprocess.run([*command, "--json"], capture_output=True, text=True, check=True)
    report = json.loads(run.stdout)
    assert report["examples"] == 24
    assert report["metrics"]["f1"] > 90
    assert "Loading weights" not in run.stderr


def test_an_unknown_label_names_the_shortest_way_out(fastnn, reviews, make_checkpoint):
    other = make_checkpoint("ForSequenceClassification", ("bad", "good"))
    assert "--label-map OLD=NEW" in fastnn("eval", reviews[0], "--model", other).err
    unnamed = make_checkpoint("ForSequenceClassification", ("LABEL_0", "LABEL_1"))
    assert "--option 'labels=[" in fastnn("eval", reviews[0], "--model", unnamed).err
