"""The unfinished files of earlier releases resume, and can be compared against."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from stored.runs import COMMANDS, EVALUATIONS, SAMPLES, SAVED

from fastnn_client import InputError, Report


def stored(names):
    """Each release, with those of the names that it has a sample of."""
    releases = sorted(SAMPLES.iterdir())
    pairs = [(r.name, name) for r in releases for name in names if any(r.glob(f"{name}*"))]
    return pytest.mark.parametrize(("release", "name"), pairs)


def fetch(release, name):
    """Copy a sample's files here, and give the one that holds its lines."""
    return Path(max(shutil.copy(path, ".") for path in (SAMPLES / release).glob(f"{name}*")))


def evaluation_of(name):
    return EVALUATIONS[name.removesuffix(".jsonl")]


def content_of(path):
    content = Path(path).read_bytes()
    return gzip.decompress(content) if Path(path).suffix == ".gz" else content


def rounded(text):
    """JSON whose floats may differ in the last digits, as those of two machines do."""
    return json.loads(text, parse_float=lambda digits: pytest.approx(float(digits), abs=1e-5))


def assert_scores_alike(report, whole):
    assert report.metrics == pytest.approx(whole.metrics, rel=1e-5)
    assert (report.examples, report.truncated) == (whole.examples, whole.truncated)
    assert report.confusion == whole.confusion
    ours, theirs = (
        {(one.source, one.expected, one.predicted) for one in own.worst_errors}
        for own in (report, whole)
    )
    assert ours == theirs


def assert_no_difference(report):
    assert report.against.metrics == pytest.approx(report.metrics, rel=1e-5)
    assert not (report.against.fixed or report.against.broken)


FROM_PYTHON = [f"{name}.jsonl" for name in EVALUATIONS]
SCORED = [name for name, command in COMMANDS.items() if command.verb == "eval"]
PREDICTED = [name for name in COMMANDS if name not in SCORED]


def test_every_run_has_a_sample_and_every_sample_a_run():
    files = {path.name for path in SAMPLES.glob("*/*")}
    names = {name.removesuffix(".partial.jsonl").replace(".npy.jsonl", ".npy") for name in files}
    assert names == {*FROM_PYTHON, *COMMANDS}


@stored(FROM_PYTHON)
def test_an_evaluation_resumes_to_the_score_of_an_unbroken_one(connect, release, name):
    run, path = evaluation_of(name).run, fetch(release, name)
    resumed = run(connect, predictions=path, resume=True)
    assert resumed.resumed == SAVED
    assert_scores_alike(resumed, run(connect))
    # The file now has lines of two releases.
    again = run(connect, predictions=path, resume=True)
    assert again.resumed == again.examples
    assert_scores_alike(again, resumed)
    assert_no_difference(run(connect, against=path))


@stored(FROM_PYTHON)
def test_an_evaluation_can_be_compared_against(connect, release, name):
    path = fetch(release, name)
    assert_no_difference(evaluation_of(name).run(connect, slice(SAVED), against=path))


@stored(FROM_PYTHON)
def test_an_evaluation_refuses_other_data(connect, release, name):
    run, path = evaluation_of(name).run, fetch(release, name)
    for keywords in ({"against": path}, {"predictions": path, "resume": True}):
        with pytest.raises(InputError, match="other data"):
            run(connect, slice(SAVED, None), **keywords)
    assert path.read_bytes() == (SAMPLES / release / name).read_bytes()


OTHER_OPTIONS = {
    "classes.jsonl": {"max_length": 6},
    "classes-cut.jsonl": {"max_length": None},
    "classes-several.jsonl": {"threshold": 0.5},
    "classes-by-hand.jsonl": {"labels": ["dog", "cat", "bird"]},
    "tags.jsonl": {"overlap": 2},
    "answers.jsonl": {"max_answer_length": 30},
    "embeddings.jsonl": {"pooling": "mean"},
    "perplexity.jsonl": {"overlap": 0},
    "generation.jsonl": {"max_tokens": 7},
    "speech.jsonl": {"language": "fr"},
    "speech-large.jsonl": {"normalizer": "basic"},
    "pictures.jsonl": {"image_processor": None},
    "boxes.jsonl": {"threshold": 0.5},
    "tokenized.jsonl": {"max_length": 7},
    "own.jsonl": {"repeat": 1},
}


@stored(OTHER_OPTIONS)
def test_an_evaluation_refuses_other_options(connect, release, name):
    keywords = {"predictions": fetch(release, name), "resume": True}
    with pytest.raises(InputError, match="cannot resume.*option"):
        evaluation_of(name).run(connect, options=OTHER_OPTIONS[name], **keywords)


@pytest.mark.parametrize(
    ("name", "option"),
    [("classes.jsonl", {"activation": "none"}), ("embeddings.jsonl", {"similarity": "dot"})],
)
def test_an_option_that_a_release_lacked_must_be_as_it_was_then(connect, name, option):
    keywords = {"predictions": fetch("0.2.0", name), "resume": True}
    with pytest.raises(InputError, match=f"cannot resume.*option {min(option)}"):
        evaluation_of(name).run(connect, options=option, **keywords)


@stored(SCORED)
def test_fastnn_eval_resumes_to_the_score_of_an_unbroken_run(fastnn, server, release, name):
    command, url = COMMANDS[name], server.grpc_url
    fetch(release, name)
    assert fastnn(*command.writing(url, name), "--resume", "--report=resumed.json").code == 0
    assert fastnn(*command.arguments(url), "--report=whole.json").code == 0
    assert Report.load("resumed.json").resumed == SAVED
    assert_scores_alike(Report.load("resumed.json"), Report.load("whole.json"))


def predictions_in(name):
    """The rows of an output as JSON, without the keys that say which run made them."""
    if name.endswith(".parquet"):
        rows = pyarrow.parquet.read_table(name).to_pylist()
    else:
        lines = content_of(f"{name}.jsonl" if name.endswith(".npy") else name).splitlines()
        rows = list(map(json.loads, lines))
    if name.endswith(".npy"):
        rows = [{**row, "row": own} for row, own in zip(rows, np.load(name).tolist(), strict=True)]
    return json.dumps([{k: row[k] for k in row.keys() - {"fingerprint", "run"}} for row in rows])


@stored(PREDICTED)
def test_fastnn_predict_resumes_to_the_lines_of_an_unbroken_run(fastnn, server, release, name):
    command, url, lines = COMMANDS[name], server.grpc_url, fetch(release, name)
    before = content_of(lines)
    assert fastnn(*command.writing(url, name), "--resume").code == 0
    assert fastnn(*command.writing(url, f"whole-{name}")).code == 0
    resumed, whole = rounded(predictions_in(name)), json.loads(predictions_in(f"whole-{name}"))
    assert len(resumed) == 8
    # A later release may add keys to its lines.
    shared = [{key: new[key] for key in old} for old, new in zip(resumed, whole, strict=True)]
    assert (resumed, resumed[SAVED:]) == (shared, whole[SAVED:])
    if name.endswith(".parquet"):
        assert not lines.exists()
    else:
        assert content_of(lines).startswith(before)


# A line of these holds too little to be scored.
UNSCORED = "predict-vectors.npy", "predict-boxes.jsonl"


@stored([name for name in COMMANDS if name not in UNSCORED])
def test_a_commands_file_can_be_compared_against(fastnn, server, release, name):
    arguments = COMMANDS[name].arguments(server.grpc_url, "eval")
    against = "--against", fetch(release, name)
    assert fastnn(*arguments, *against, f"--limit={SAVED}", "--report=report.json").code == 0
    assert_no_difference(Report.load("report.json"))
