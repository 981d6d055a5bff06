import json
import math
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from fastnn_client import InputError, Report
from fastnn_client._reports.report import Against, Change, ConfusionMatrix, Mistake, Run, Timing
from fastnn_client.metrics import ClassScores

# Written by the first release. It is never regenerated: every later one must read it.
FORMAT_1 = Path(__file__).with_name("report-format-1.json")


@pytest.fixture
def report():
    return Report.load(FORMAT_1)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())


def test_format_1_loads_and_keeps_its_keys(report, tmp_path):
    assert report.confusion.counts == ((1, 1), (0, 2))
    assert report.worst_errors[0].input == "Café"
    assert (report.latency.p90_ms, report.throughput) == (30, 8)
    report.save(tmp_path / "r.json")
    written, released = (json.loads(path.read_bytes()) for path in (tmp_path / "r.json", FORMAT_1))
    del written["latency"]["rows"]
    assert {key: written[key] for key in released} == released


def test_nan_and_half_characters_stay_strict_json(tmp_path):
    Report(metrics={"a": math.nan}, examples=1, seconds=0, model_name="\udcff").save(tmp_path / "r")
    assert json.loads((tmp_path / "r").read_text("utf-8"))["metrics"] == {"a": None}
    loaded = Report.load(tmp_path / "r")
    assert math.isnan(loaded.metrics["a"])
    assert loaded.model_name == "\udcff"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format version 2.*upgrade"),
        ('"format_version": 1,', "", "not a report"),
        ('"examples": 4,\n', '"examples": "4",', "damaged: examples"),
        ('"seconds": 0.5,', "", "damaged.*seconds"),
        ("8.0\n}", "", "not a report saved as JSON"),
    ],
)
def test_what_cannot_be_loaded(tmp_path, old, new, message):
    (tmp_path / "r.json").write_text(FORMAT_1.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(InputError, match=message):
        Report.load(tmp_path / "r.json")


def test_a_failed_save_keeps_the_old_report(report, tmp_path, monkeypatch):
    def fill_the_disk(path, data):
        path.touch()
        raise OSError("No space left on device")

    (tmp_path / "r.json").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        report.save(tmp_path / "r.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_table(report):
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert lines[0] == "sentiment, version 2, text-classification, over gRPC"
    assert {"f1 73.50", "cut to fit the model 1", "latency p50 12 ms"} <= set(lines)
    assert "\x1b" not in str(replace(report, model_name="\x1b[2J"))
    almost = replace(report.comparison, equal_predictions=99.9999)
    assert "99.99%" in str(replace(report, comparison=almost))


def test_page_shows_everything_and_loads_nothing(report, tmp_path):
    report.save(tmp_path / "r.html")
    html = (tmp_path / "r.html").read_text("utf-8")
    page = Page(html)
    assert {"73.50", "Confusion matrix", "Café", "a.csv:3"} <= set(page.texts)
    heights = [found["style"] for _, found in page.tags if found.get("class") == "bar"]
    assert heights == ["height: 100.0%", "height: 50.0%"]
    assert not any({"src", "href"} & found.keys() or tag == "script" for tag, found in page.tags)
    assert "url(" not in html


def test_text_stays_text(report):
    def filled_with(text):
        return replace(
            report,
            metrics={text: text},
            model_name=text,
            task=text,
            confusion=ConfusionMatrix(labels=(text,), counts=((1,),)),
            worst_errors=(Mistake(source="a", input=text, expected=text, predicted=text),),
        )

    markup = '"><script>alert(1)</script><img src=x>{{ 7 * 7 }}&amp;'
    plain, marked = (Page(filled_with(text).to_html()) for text in ("WORD", markup))
    assert [(tag, list(found)) for tag, found in marked.tags] == [
        (tag, list(found)) for tag, found in plain.tags
    ]
    assert marked.texts == [text.replace("WORD", markup) for text in plain.texts]


def test_a_matrix_that_does_not_fit_becomes_a_list(report):
    counts = tuple(tuple(77 * ((a, b) == (3, 4)) for b in range(30)) for a in range(30))
    confusion = ConfusionMatrix(labels=tuple(f"c{i}" for i in range(30)), counts=counts)
    texts = Page(replace(report, confusion=confusion).to_html()).texts
    assert "Confusion matrix" not in texts
    assert texts[texts.index("Times") + 1 :][:3] == ["c3", "c4", "77"]


def with_everything(report, text="WORD"):
    change = Change(source="a.csv:7", input=text, expected=text, predicted=text, other=text)
    return replace(
        report,
        model_name=text,
        metrics={"accuracy": 91.5, "f1": 88.0, text: 1.5},
        intervals={"accuracy": (86.8, 94.6)},
        latency=replace(report.latency, rows=96),
        against=Against(
            name=text,
            metrics={"accuracy": 90.5, "f1": 93.0},
            differences={"accuracy": 1.0, "f1": -5.0},
            intervals={"accuracy": (-2.8, 4.8), "f1": (-7.0, -3.0)},
            worse=("f1",),
            fixed=8,
            broken=6,
            broken_examples=(change,),
        ),
        per_class=(ClassScores(label=text, support=1200, scores={"f1": 71.25}),),
        figures={"output_tokens": 12345.0},
        timing=Timing(client=20.0, queue=5.0, model=75.0, batch_rows=32, concurrency=4),
        run=Run(data=text, fingerprint="9f3a", device="cuda:0", options={"a": None, "b": text}),
        notes=("Rows were sent alone.", f"It says {text}"),
    )


def test_every_field_comes_back_from_json(report, tmp_path):
    with_everything(report).save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json") == with_everything(report)
    document = json.loads((tmp_path / "r.json").read_bytes())
    assert document["intervals"] == {"accuracy": [86.8, 94.6]}
    assert {"metrics", "differences", "intervals", "fixed", "broken"} <= document["against"].keys()


def test_the_table_says_whether_a_difference_is_noise(report):
    lines = {" ".join(line.split()) for line in str(with_everything(report)).splitlines()}
    assert lines >= {
        "accuracy 91.50 86.80 to 94.60",
        "accuracy 91.50 90.50 +1.00 -2.80 to +4.80 within noise",
        "f1 88.00 93.00 -5.00 -7.00 to -3.00 worse",
        "8 examples fixed, 6 broken.",
        "latency is from 3 requests of 32 rows",
        "output tokens 12,345",
        "time in the model 75%",
        "batch size up to 32 rows",
    }


def test_a_terminal_gets_no_control_codes_but_every_scripts_spelling(report):
    written = "a\x1b[2Jb\x9bc\u202ed\re\u3000می\u200cشود"
    assert "a?[2Jb?c?d e می\u200cشود" in str(replace(report, model_name=written))


def test_rounding_errors_show_as_zero_and_small_scores_keep_their_digits():
    report = Report(
        metrics={"spearman": -1.287e-15, "mae": 3.2e-6},
        intervals={"mae": (2.9e-6, 3.6e-6)},
        against=Against(metrics={"spearman": 0.0}, differences={"spearman": -1.287e-15}),
        examples=9,
        seconds=1,
    )
    assert {" ".join(line.split()) for line in str(report).splitlines()} >= {
        "spearman 0.00",
        "spearman 0.00 0.00 +0.00",
        "mae 3.200e-06 0.0000029 to 0.0000036",
    }


def rendered_markdown(report):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(report.to_markdown())


FORMS = pytest.mark.parametrize("form", [Report.to_html, Report._repr_html_, rendered_markdown])


@FORMS
def test_each_form_shows_the_comparison_the_classes_and_the_record(report, form):
    texts = set(Page(form(with_everything(report))).texts)
    assert texts >= {"-2.80 to +4.80", "worse", "a.csv:7", "1 of 6.", "71.25", "75%", "9f3a"}


@pytest.mark.parametrize("form", [str, Report.to_html, Report._repr_html_, rendered_markdown])
def test_a_report_of_unlabelled_data_shows_how_the_models_differ(form, tmp_path):
    change = Change(source="a.csv:7", input="so so", predicted="good", other="bad")
    against = Against(name="old", agreement=98.5, max_difference=0.31, differing_examples=(change,))
    report = Report(
        metrics={},
        examples=200,
        seconds=1.0,
        against=against,
        run=Run(device="cuda:0"),
        notes=("Rows were sent alone.",),
    )
    text = " ".join(Page(form(report).rpartition("</style>")[2]).texts)
    for part in "Against old", "98.50%", "0.31", "so so", "1 of 3.", "on cuda:0", "sent alone.":
        assert part in text
    assert "expected" not in text.lower() and "interval" not in text
    report.save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json") == report


@FORMS
def test_text_stays_text_in_each_form(report, form):
    markup = r"<img src=x> a|b \| `c` **d** _e_ ~~f~~ [g](h) ![i](j) &amp; {{ 7 }} # \ ok"
    plain, marked = (Page(form(with_everything(report, text))) for text in ("WORD", markup))
    assert marked.tags == plain.tags
    assert marked.texts == [text.replace("WORD", markup) for text in plain.texts]


def test_markdown_mentions_nobody_and_keeps_its_rows(report, tmp_path):
    with_everything(report, "@all\n\nsee #12 or http://a.example/b").save(tmp_path / "r.md")
    assert "| `@all` see `#12` or `http://a.example/b` |" in (tmp_path / "r.md").read_text("utf-8")
