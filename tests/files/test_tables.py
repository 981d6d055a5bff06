import csv
import gzip
import io
import re
import tracemalloc
import unicodedata

import pandas
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastnn_client import InputError, read_examples
from fastnn_client.processors import TextClassificationProcessor

ROWS = [
    ("A fine, warm film", "pos"),
    ('The café scene was "dull"', "neg"),
    ("It’s Zoë’s best; go", "pos"),
    ("Two lines\nin one cell", "neg"),
    ("Not worth it", "neg"),
]
CLEAN = [{"text": text, "label": label} for text, label in ROWS]


def table(rows=ROWS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header] * bool(header) + rows)
    return out.getvalue()


SAME = {
    "clean": table(),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "pipes": table(delimiter="|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "bom": table().encode("utf-8-sig"),
    "crlf": table().replace("\n", "\r\n"),
    "cr": table().replace("\n", "\r"),
    "utf-16": table(delimiter="\t").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + table()).encode("utf-16-be"),
    "utf-16 without a mark": table().encode("utf-16-le"),
    "utf-16 big-endian without a mark": table().encode("utf-16-be"),
    "utf-32": table().encode("utf-32"),
    "windows-1252": table().encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", table()),
    "title": "Reviews of 2024\n" + table(),
    "padded title": "Reviews,\n,\n" + table(),
    "export details": "Exported,2024-01-01\nBy,a script\n\n" + table(),
    "sep line": "sep=;\n" + table(delimiter=";"),
    "empty rows": table([ROWS[0], (), ("", ""), ("  ",), *ROWS[1:], ()]),
    "header case": table(header=(" Text", "LABEL ")),
    "other usual names": table(header=("Sentence", "Sentiment")),
    "column order": table([row[::-1] for row in ROWS], ("label", "text")),
    "pandas index": table([(i, *row) for i, row in enumerate(ROWS)], ("", "text", "label")),
    "trailing separator": table([(*row, "") for row in ROWS], ("text", "label", "")),
    "padded labels": table([(text, f" {label} ") for text, label in ROWS]),
    "joined files": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "code fence": f"```csv\n{table()}```\n",
    "no header": table(header=()),
    "no header, label first": table([row[::-1] for row in ROWS], header=()),
    "no header, but a title": "Reviews,\n,\n" + table(header=()),
}


@pytest.mark.parametrize("name", ["data.csv", "DATA.TSV", "data.txt"])
@pytest.mark.parametrize("form", SAME)
def test_untidy_tables_read_as_the_clean_one(read, form, name):
    assert read(SAME[form], name, labels=True) == CLEAN


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"never closed', "plain", "plain too", "last"],
        ['"opens here', "in between", 'closes here"', 'a 5" disk'],
        ['"opens here', 'has "both" inside', '"opens again', "last"],
        ['"Go" she said', 'a 5" disk', '"Hi" and "bye"', 'ends"'],
    ],
)
def test_stray_quotes_swallow_no_row(read, separator, texts):
    rows = [
        *zip(texts, ["pos", "neg", "pos", "neg"], strict=True),
        *[("ok", "pos"), ("no", "neg")] * 2,
    ]
    content = "".join(f"{text}{separator}{label}\n" for text, label in [("text", "label"), *rows])
    assert read(content) == [{"text": text, "label": label} for text, label in rows]


@pytest.mark.parametrize("cell", ['"He said "hi", twice"', r'"He said \"hi\", twice"'])
def test_quotes_that_were_not_doubled(read, cell):
    assert read(f"text,label\n{cell},pos\n") == [{"text": 'He said "hi", twice', "label": "pos"}]


PROPERTY = settings(
    max_examples=80,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
PIECES = [*"ab ,;|\"'\\\n\té1", "\r\n", '""', ", 1", "text", "😊"]
cells = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
dialects = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
)
texts = cells.map(lambda text: f"x{text}y".replace("\r", ""))


@PROPERTY
@given(st.lists(st.tuples(texts, texts, st.sampled_from("01")), min_size=1), dialects)
def test_whatever_the_csv_module_writes_comes_back(read, rows, dialect):
    content = table(rows, ("sentence1", "sentence2", "label"), **dialect)
    assert [tuple(example.values()) for example in read(content)] == rows


@PROPERTY
@given(
    st.lists(st.tuples(cells, st.sampled_from("01"), cells), min_size=1), dialects, st.booleans()
)
def test_whatever_pandas_writes_comes_back_to_the_last_space(read, own_task, rows, dialect, index):
    frame = pandas.DataFrame(rows, columns=["left", "middle", "right"])
    dialect["sep"] = dialect.pop("delimiter")
    found = read(frame.to_csv(index=index, **dialect), task=own_task)
    assert [(row["left"], row["middle"], row["right"]) for row in found] == rows


def test_a_cell_of_a_megabyte_leaves_the_users_csv_limit_alone(read):
    text = 'a "long" line\n' * 80_000 + "end"
    before = csv.field_size_limit(1000)
    try:
        assert read(table([(text, "pos")])) == [{"text": text, "label": "pos"}]
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(before)


def test_glue_keeps_every_quote(read, caplog):
    texts = ['"Go" he said', '"opens here', 'closes here"', '"Whole."', 'a 5" disk']
    content = "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert [example["text"] for example in read(content, "dev.tsv")] == texts
    assert "dev.tsv:3: the quotes can be read two ways" in caplog.text and "--quotes" in caplog.text


@pytest.mark.parametrize("separator", ",\t")
def test_two_sound_readings_are_said_and_a_flag_settles_them(read, caplog, separator):
    content = 'text,label\n"opens,pos\ncloses",neg\n'.replace(",", separator)
    as_csv = [{"text": f"opens{separator}pos\ncloses", "label": "neg"}]
    assert read(content, quotes=True) == as_csv
    assert [example["text"] for example in read(content, quotes=False)] == ['"opens', 'closes"']
    assert not caplog.text
    assert read(content) == as_csv
    assert "data.csv:2: the quotes can be read two ways" in caplog.text
    assert "--no-quotes" in caplog.text
    with pytest.raises(InputError, match="csv:4: the quotes are not valid CSV"):
        read(content + f'"a" b{separator}pos\n', quotes=True)


@pytest.mark.parametrize("index", [True, False])
def test_the_numbered_header_of_pandas_is_no_example(read, index):
    found = read(pandas.DataFrame(ROWS).to_csv(index=index), labels=True)
    assert [(example["text"], example["label"]) for example in found] == ROWS


@pytest.mark.parametrize(
    ("form", "said"),
    [
        ("clean", None),
        ("utf-16", None),
        ("windows-1252", "Windows-1252.*--encoding"),
        ("title", "csv:2: .* skipped the lines above as a title"),
        ("joined files", "csv:4: skipped a repeat of the header"),
        ("no header", "text=1, label=2; see --column"),
        ("no header, but a title", "csv:3: skipped the lines above"),
    ],
)
def test_guesses_are_logged(read, caplog, form, said):
    read(SAME[form])
    assert re.search(said, caplog.text) if said else not caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("€€€€", "cp1252"), ("café", "cp1252"), ("Это не то", "utf-8"), ("😊", "utf-16")],
)
@pytest.mark.parametrize("rows_before", [0, 3000])
def test_an_accent_reads_right_wherever_it_lies(read, text, encoding, rows_before):
    content = "text,label\n" + "plain words,1\n" * rows_before + f"{text},1\n"
    assert read(content.encode(encoding))[-1]["text"] == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text", ["é", "£5", "€€€€", "naïve", "déjà vu", "½ ¼ ±§", "# \x1b[0m", "charset=cp1252 é"]
)
def test_text_that_is_no_prose_keeps_its_encoding(read, text, encoding):
    for count in (1, 2, 3):
        found = read(
            (f"{text}\n" * count).encode(encoding), task="language-modeling", format="text"
        )
        assert found == [{"text": text}] * count


LEGACY = {
    "cp1251": ["Отличный фильм, всем советую", "Скучно и слишком долго"],
    "koi8_r": ["Отличный фильм, всем советую", "Скучно и слишком долго"],
    "cp1250": ["Świetny film, polecam każdemu", "Nudny i zbyt długi"],
    "iso8859_2": ["Świetny film, polecam każdemu", "Nudny i zbyt długi"],
    "cp1254": ["Çok güzel bir film, beğendim", "Sıkıcı ve uzun"],
    "cp1253": ["Πολύ καλή ταινία", "Βαρετή και μεγάλη"],
    "gbk": ["这部电影很好看", "太无聊了"],
    "shift_jis": ["とても良い映画", "退屈でした"],
    "euc_kr": ["정말 좋은 영화", "너무 지루해요"],
    "utf-16-le": ["这部电影很好看", "太无聊了"],
}


@pytest.mark.parametrize("encoding", LEGACY)
@pytest.mark.parametrize(("before", "repeats"), [(0, 1), (0, 1000), (5000, 1)])
def test_other_encodings_are_found(read, caplog, encoding, before, repeats):
    texts = ["only plain words here"] * before + LEGACY[encoding] * repeats
    found = read(table([(text, "1") for text in texts]).encode(encoding))
    assert [example["text"] for example in found] == texts
    assert ("not Unicode, so read as" in caplog.text) != encoding.startswith("utf")


def test_an_accent_past_the_scanned_part_names_the_flag(read):
    content = gzip.compress((b"x" * 2**20 + b"\n") * 65 + b"caf\xe9\n", 1)
    with pytest.raises(InputError, match=":66: .*--encoding"):
        read(content, "a.txt.gz", "language-modeling", format="text")


@pytest.mark.parametrize("shift", range(4))
def test_the_encodings_sample_cuts_no_character(read, shift):
    text = "x" * shift + "映画😊" * 2000
    for encoding in ("utf-8", "utf-16"):
        assert read(f"text\n{text}\n".encode(encoding)) == [{"text": text}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nok,pos\nbad, very bad,neg\n", r"csv:3: the row has 3 cell.*double quotes"),
        ("text,label\nok,pos\n\nno label\nok,neg\n", r"csv:4: the row has 1 cell"),
        ('text,label\n"a\nb",pos\n,neg\n', r"csv:4: the text is empty"),
        ("text,label\nok,pos\nfine,\n", r"csv:3: the label is empty"),
        ("words,stars\nok then,1\n", r"--text-column and --label-column.*'words', 'stars'"),
        ("text,Text,label\na,b,c\n", r"2 columns are called 'text'"),
        ("a b,1\nc d,0\ntext,label\ne f,1\ng h,0\n", r"csv:1: this looks like data"),
        ("short\na b,1\nc d,0\n", r"csv:1: .*--skip-lines"),
        ("text,label\n", r"holds no examples"),
        ("", r"holds no examples"),
        (("text,label\n" + "é,a\n" * 3).encode() + b"\xe9,b\n", r"csv:5: .*--encoding"),
        ("text,label,\nok,pos,\nbad, very bad,neg,\n", r"csv:3: the row has 4 cell"),
        ("label,text,,\npos,ok,,\nneg,bad, very bad,\n", r"csv:3: the text may go on.*--text-col"),
        (("text,label\n" + "é,a\n" * 3000).encode() + b"\xe9,b\n", r"csv:3002: .*--encoding"),
        (b"PK\x03\x04\x14\x00", r"save it as CSV"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_what_cannot_be_read_is_named(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content, labels=True)


def test_options_settle_what_content_cannot(read):
    content = "made today\nwords:stars\nПлохо:1\n".encode("cp1251")
    options = {"encoding": "cp1251", "separator": ":", "skip_lines": 1, "label_map": {"1": "bad"}}
    columns = {"text": "WORDS", "label": 2}
    assert read(content, columns=columns, **options) == [{"text": "Плохо", "label": "bad"}]
    with pytest.raises(InputError, match="no column is called 'wrods'.*'words', 'stars'"):
        read(content, columns={"text": "wrods"}, **options)


def test_a_first_row_that_may_be_a_header_is_not_guessed_at(read):
    content, columns = "first,second\nsome words,good\nmore words,bad\n", {"text": 1, "label": 2}
    with pytest.raises(InputError, match="--header-row or --no-header-row"):
        read(content, columns=columns)
    assert len(read(content, columns=columns, header_row=True)) == 2
    assert len(read(content, columns=columns, header_row=False)) == 3


def test_half_of_a_pair_is_not_left_out(read):
    assert read("text,sentence2\na b,c d\n") == [{"text": "a b", "text_pair": "c d"}]


def test_one_column_keeps_its_commas(read):
    assert read('text\nWell, fine\n"Yes, really"\n') == [
        {"text": "Well, fine"},
        {"text": "Yes, really"},
    ]


@pytest.mark.parametrize(
    ("cell", "score"), [("4,75", 4.75), ("1e0", 1), ("４", 4), ("0,125", 0.125)]
)
def test_scores(read, cell, score):
    (example,) = read(f"sentence1;sentence2;score\na;b;{cell}\n", task="embedding")
    assert example == {"text": "a", "text_pair": "b", "label": score}


@pytest.mark.parametrize("cell", ["1,234", "NaN", "n/a", "1_0"])
def test_doubtful_scores(read, cell):
    with pytest.raises(InputError, match=f"csv:2: .*{cell}"):
        read(f"sentence1;sentence2;score\na;b;{cell}\n", task="embedding")


@pytest.mark.parametrize("tokens", ["\"['Bob', 'ran']\"", "['Bob' 'ran']", "Bob ran"])
def test_lists_in_cells(read, tokens):
    found = read(f"tokens,tags\n{tokens},B-PER O\n", task="token-classification")
    assert found == [{"tokens": ["Bob", "ran"], "tags": ["B-PER", "O"]}]


def test_questions_in_a_table(read):
    rows = [("Q", "C", cell) for cell in ("C", "", '["a", "b"]', "{'text': ['a']}", "[sic]")]
    found = read(table(rows, ("question", "context", "answers")), task="question-answering")
    assert [example["answers"] for example in found] == [["C"], [], ["a", "b"], ["a"], ["[sic]"]]


def test_reading_is_lazy_and_repeatable(tmp_path):
    path = tmp_path / "big.csv"
    path.write_text(table([("word " * 200, "pos")] * 10_000))
    examples = read_examples(path, "text-classification")
    tracemalloc.start()
    counts = [sum(1 for _ in examples) for _ in range(2)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts == [10_000, 10_000]
    assert peak < path.stat().st_size / 2


def test_stsb_needs_no_options(shared_data):
    path = shared_data / "stsb/stsb-en-dev.csv"
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(unicodedata.normalize("NFC", line) for line in file)
        expected = [(a.strip(), b.strip(), float(score)) for a, b, score in rows]
    found = read_examples(path, "embedding", labels=True)
    assert [(e["text"], e["text_pair"], e["label"]) for e in found] == expected


def test_a_run_of_punctuation_is_still_windows_1252(read):
    assert read("text\nÉté…”——•\n".encode("cp1252")) == [{"text": "Été…”——•"}]


def test_a_label_with_a_symbol_finds_the_models_name(read):
    (example,) = read("text,label\nA large flat,㎡\n")
    assert TextClassificationProcessor(labels=["℃", "㎡"]).target(example) == 1


def test_offsets_index_the_text_as_the_file_has_it(read):
    texts = ["   the tower  ", "the\r\n\r\nfilm\r\n"]
    rows = [(" 7 ", " Who? ", text, " a\r\nb ") for text in texts] + [("8", "Why?", "c", " ")]
    content = table(rows, ("id", "question", "context", "answer"), lineterminator="\r\n")
    assert read(content, task="question-answering") == [
        *({"id": "7", "question": "Who?", "context": text, "answers": ["a\nb"]} for text in texts),
        {"id": "8", "question": "Why?", "context": "c", "answers": []},
    ]
    content = table([(text,) for text in texts], ("text",), lineterminator="\r\n")
    assert read(content, task="token-classification") == [{"text": text} for text in texts]
    found = read("tags; tokens\n O B-X ; ['a', 'b'] \n", task="token-classification")
    assert found == [{"tokens": ["a", "b"], "tags": ["O", "B-X"]}]


def test_last_columns_without_a_name(read, own_task, caplog):
    content = 'v1,v2,,\nham,See you,,\nspam,"Win, now", and more,\n'
    assert read(content, columns={"text": "v2", "label": "v1"}) == [
        {"text": "See you", "label": "ham"},
        {"text": "Win, now", "label": "spam"},
    ]
    assert "csv:3: left out the cells of the columns that have no name" in caplog.text
    assert read(content, task=own_task) == [
        {"v1": "ham", "v2": "See you"},
        {"v1": "spam", "v2": "Win, now", "3": " and more"},
    ]
    assert read("text,label,\nok,pos,seen\n") == [{"text": "ok", "label": "pos"}]
    assert read("text,\nok,pos\n", columns={"label": 2}) == [{"text": "ok", "label": "pos"}]
    assert read("a,b,\n1,2,3\n4,5,6\n", task=own_task)[0] == {"a": "1", "b": "2", "3": "3"}


@pytest.mark.parametrize("title", ["Report,\n,\n", "# Exported: today\n# By: a script\n"])
def test_a_title_above_the_table_of_an_own_task(read, own_task, title):
    assert read(title + "a,b\n1,2\n3,4\n5,6\n", task=own_task)[0] == {"a": "1", "b": "2"}


def test_line_ends_show_that_a_csv_writer_made_the_quotes(read, caplog):
    found = read('text,label\r\n"Well, fine\n",pos\r\n')
    assert found == [{"text": "Well, fine", "label": "pos"}] and not caplog.text


@pytest.mark.parametrize("cell", ["", '""'])
def test_an_empty_cell_of_a_lone_column_is_not_skipped_in_silence(read, caplog, cell):
    assert len(read(f"text\nfine\n{cell}\ndull\n")) == 2
    assert "csv:3: skipped the rows whose cells are all empty" in caplog.text
