"""Every task, with options that are not its defaults: against another model, and resumed."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from stored import made_up, toys

from fastnn_client import InputError, evaluate, processors


@dataclass(frozen=True)
class Case:
    """`options` change version 2's outcome. Each of `changes` is another run's, one at a time."""

    model: str
    kind: type
    options: dict
    changes: dict

    @property
    def examples(self):
        examples = made_up.examples(self.model)
        if self.kind is processors.TokenizedProcessor:
            return [{**toys.tokenizer()(e["text"]), "label": e["label"]} for e in examples]
        return examples

    def run(self, client, options=None, **keywords):
        options = self.options if options is None else options
        if self.kind is made_up.Lengths:
            processor = self.kind(**options)
        else:
            processor = self.kind.from_client(client, **options)
        return evaluate(client, self.examples, processor, progress=False, **keywords)


MULTI = "multi_label_classification"
CASES = {
    "classes": Case(
        "classifier",
        processors.TextClassificationProcessor,
        {"max_length": 6},
        {"max_length": 7, "problem_type": MULTI, "labels": ["dog", "cat", "bird"]},
    ),
    "several-labels": Case(
        "classifier",
        processors.TextClassificationProcessor,
        {"problem_type": MULTI, "threshold": 0.7},
        {"threshold": 0.6},
    ),
    "tags": Case(
        "tagger",
        processors.TokenClassificationProcessor,
        {"max_length": 7, "overlap": 1},
        {"max_length": 8, "overlap": 2},
    ),
    "answers": Case(
        "answerer",
        processors.QuestionAnsweringProcessor,
        {"max_length": 12, "overlap": 2, "max_answer_length": 1, "n_best": 2},
        {"overlap": 3, "max_answer_length": 2, "allow_no_answer": True},
    ),
    "embeddings": Case(
        "embedder",
        processors.EmbeddingProcessor,
        {"pooling": "weightedmean", "prompt": "who works ", "truncate_dim": 3},
        {"pooling": "max", "prompt": "", "truncate_dim": 2, "include_prompt": False},
    ),
    "perplexity": Case(
        "predictor",
        processors.LanguageModelingProcessor,
        {"max_length": 5, "overlap": 2},
        {"max_length": 6, "overlap": 1},
    ),
    "pictures": Case(
        "viewer",
        processors.ImageClassificationProcessor,
        {"labels": toys.CLASSES},
        {"labels": ["dog", "cat", "bird"]},
    ),
    "boxes": Case(
        "detector", processors.ObjectDetectionProcessor, {"threshold": 0.75}, {"threshold": 0.25}
    ),
    "raw-transcripts": Case(
        "listener",
        processors.SpeechRecognitionProcessor,
        {"normalizer": False},
        {"normalizer": "basic", "chunk_seconds": 0.05},
    ),
    "german": Case(
        "listener", processors.SpeechRecognitionProcessor, {"language": "de"}, {"language": "en"}
    ),
    "generation": Case(
        "writer",
        processors.TextGenerationProcessor,
        {"template": "who {source}", "max_tokens": 6},
        {"template": "{source}", "max_tokens": 5, "stop": "film", "bleu_tokenizer": "char"},
    ),
    "tokenized": Case(
        "classifier",
        processors.TokenizedProcessor,
        {"max_length": 6},
        {"max_length": 7, "pad_token_id": 1},
    ),
    "own": Case(
        "classifier",
        made_up.Lengths,
        {"repeat": 2, "offset": 1, "text_key": "text"},
        {"repeat": 3, "offset": 2, "text_key": "label"},
    ),
}
# What a case's examples cannot be run without.
NEEDED = {"generation": {"template": "who {source}"}, "several-labels": {"problem_type": MULTI}}


def outcome(report):
    """The scores, and the mistakes too, as a detector's threshold shows only in those."""
    return report.metrics, [(one.expected, one.predicted) for one in report.worst_errors]


def reference(name, connect, **keywords):
    """A run of version 2 alone. A model with its own labels is not given those of the other."""
    options = {key: value for key, value in CASES[name].options.items() if key != "labels"}
    return CASES[name].run(connect(CASES[name].model, 2), options, **keywords)


def assert_compares(report, ours, theirs):
    """`report` says what the two separate runs say."""
    assert report.metrics == pytest.approx(ours.metrics)
    assert report.against.metrics == pytest.approx(theirs.metrics)
    assert report.against.metrics != pytest.approx(ours.metrics)
    wrong, others = ({one.source for one in own.worst_errors} for own in (ours, theirs))
    if report.against.fixed is not None:
        counts = report.against.fixed, report.against.broken
        assert counts == (len(others - wrong), len(wrong - others))


def test_every_task_with_scores_has_a_case():
    public = (getattr(processors, name) for name in processors.__all__)
    tasks = {kind for kind in public if getattr(kind, "task", None)}
    assert tasks - {case.kind for case in CASES.values()} == {
        processors.TextToSpeechProcessor,
        processors.RetrievalProcessor,  # these two are in tests/search
        processors.RerankingProcessor,
    }


@pytest.mark.parametrize("name", CASES)
def test_a_cases_options_matter(connect, name):
    """Else the tests below would pass with options that were dropped."""
    case = CASES[name]
    client = connect(case.model, 2)
    assert outcome(case.run(client)) != outcome(case.run(client, NEEDED.get(name, {})))


@pytest.mark.parametrize("name", CASES)
def test_the_other_model_gets_the_options_and_its_own_tokenizer_and_labels(connect, name):
    case = CASES[name]
    client = connect(case.model)
    report = case.run(client, against=connect(case.model, 2))
    assert_compares(report, case.run(client), reference(name, connect))


@pytest.mark.parametrize("name", CASES)
def test_another_models_file_gives_its_scores(connect, name):
    case = CASES[name]
    client, theirs = connect(case.model), reference(name, connect, predictions="other.jsonl")
    assert_compares(case.run(client, against="other.jsonl"), case.run(client), theirs)


@pytest.mark.parametrize("name", [name for name in CASES if name != "tokenized"])
def test_the_command_compares_as_two_runs_in_python_do(fastnn, server, connect, name):
    case = CASES[name]
    command = ["eval", f"{case.model}.jsonl", "-u", server.grpc_url, "--json"]
    command += ["-m", case.model, "--model-version", 1, "--against", f"{case.model}:2"]
    command += ["--task", case.kind.task or "stored.made_up:Lengths"]
    command += [f"--option={key}={json.dumps(value)}" for key, value in case.options.items()]
    report = json.loads(fastnn(*command).out)
    assert report["metrics"] == pytest.approx(case.run(connect(case.model)).metrics)
    assert report["against"]["metrics"] == pytest.approx(reference(name, connect).metrics)


def test_the_command_keeps_the_space_that_ends_a_prompt(fastnn, server, connect):
    command = ["eval", "embedder.jsonl", "-u", server.grpc_url, "-m", "embedder", "--json"]
    report = json.loads(fastnn(*command, "--option", "prompt=who works ").out)
    expected = CASES["embeddings"].run(connect("embedder", 2), {"prompt": "who works "})
    assert report["metrics"] == pytest.approx(expected.metrics)


def stop_halfway(case, client, path):
    """A whole run's report. Its file is then cut in the middle of the fifth line."""
    whole = case.run(client, predictions=path)
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:4]) + lines[4][:20])
    return whole


@pytest.mark.parametrize("name", CASES)
def test_a_run_resumes_with_the_same_options(connect, name):
    case, path = CASES[name], Path("p.jsonl")
    whole = stop_halfway(case, connect(case.model), path)
    resumed = case.run(connect(case.model), predictions=path, resume=True)
    assert (resumed.resumed, resumed.examples, resumed.truncated) == (4, 8, whole.truncated)
    assert (outcome(resumed), resumed.intervals) == (outcome(whole), whole.intervals)


CHANGES = [f"{name}:{option}" for name, case in CASES.items() for option in case.changes]


@pytest.mark.parametrize(
    "change",
    CHANGES,
)
def test_a_run_does_not_resume_with_another_option(connect, change):
    name, option = change.split(":")
    case, path = CASES[name], Path("p.jsonl")
    stop_halfway(case, connect(case.model), path)
    content, options = path.read_bytes(), {**case.options, option: case.changes[option]}
    with pytest.raises(InputError, match=f"cannot resume.*{option}"):
        case.run(connect(case.model), options, predictions=path, resume=True)
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", CASES)
def test_a_run_does_not_resume_on_another_version(connect, name):
    case, path = CASES[name], Path("p.jsonl")
    stop_halfway(case, connect(case.model), path)
    with pytest.raises(InputError, match="cannot resume.*version"):
        case.run(connect(case.model, 2), predictions=path, resume=True)
