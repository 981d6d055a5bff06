"""No text is left out, and labels are whole, in every format."""

import json
import pickle

import pandas
import pytest

from fastnn_client import InputError, read_examples
from fastnn_client.processors import TextClassificationProcessor, TextGenerationProcessor

TASK = "text-classification"
TEXTS = ["Marta built it.", "It was a good film.", "Nobody knows why"]
SAVERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "frame": None,
}


@pytest.fixture(params=SAVERS)
def saved(request, tmp_path):
    """Save columns in each format, and read them back."""

    def save_and_read(cells, task=TASK, **options):
        frame, path, save = pandas.DataFrame(cells), tmp_path / request.param, SAVERS[request.param]
        if save:
            save(frame, path)
        return list(read_examples(path if save else frame, task, **options))

    return save_and_read


@pytest.mark.parametrize("task", [TASK, "embedding"])
def test_a_query_and_a_text_are_a_pair(saved, task):
    for names in [
        "query text",
        "question text",
        "Query content",
        "question document",
        "query body",
    ]:
        query, text = names.split()
        first = saved({text: TEXTS, query: "towers", "label": [1, 0, 0]}, task, labels=True)[0]
        assert (first["text"], first["text_pair"]) == ("towers", TEXTS[0])
    alone = saved({"query": "towers", "text": TEXTS}, task, columns={"text": "text"})
    assert [example.keys() - {"source"} for example in alone] == [{"text"}] * 3


def test_a_second_text_is_asked_about(saved):
    cells = {"title": ["", "Great phone", ""], "body": TEXTS}
    with pytest.raises(InputError, match="[23]: both 'body' and 'title'.*--text-pair-column"):
        saved(cells)
    for settled in ({"columns": {"text": "body"}}, {"keep": ["title"]}):
        assert [example["text"] for example in saved(cells, **settled)] == TEXTS
    with pytest.raises(InputError, match="both 'text' and 'Begründung' hold text"):
        saved({"text": TEXTS, "Begründung": "Das war wirklich nicht gut"})
    with pytest.raises(InputError, match="both 'query' and 'title'"):
        saved({"query": "towers", "title": "On towers", "text": TEXTS})


@pytest.mark.parametrize(
    "task", [TASK, "embedding", "token-classification", "language-modeling", "text-to-speech"]
)
@pytest.mark.parametrize("other", ["Who built it?", "这座塔是谁建造的？", "кто построил эту башню"])
def test_every_task_of_one_text_asks(read, task, other):
    content = f"other,text\n{other},Marta built it.\n"
    with pytest.raises(InputError, match="csv:2: both 'text' and 'other'.*--text-column"):
        read(content, task=task)
    assert read(content, task=task, columns={"text": "text"}) == [{"text": "Marta built it."}]


METADATA = {
    "tweet_id": ["a1", "b2", "c3"],
    "created": ["Mon Apr 06 22:19:45 PDT 2009", "3 de marzo de 2020", "2 days ago"],
    "query": "NO_QUERY",
    "question": ["True", "False", "False"],
    "user": ["Ludwig van Beethoven", "ann_b", "Dr. Jo Smith Jr."],
    "page_link": "https://example.com/a b?c=d",
    "origin": ["https://example.com/a", "The New York Times", "Twitter for iPhone"],
    "shelf": ["Home & Kitchen > Small Appliances", "red, green, blue, black", "Books"],
    "productCategory": "health and personal care",
    "label_text": "it is rather good",
    "subject": ["politics", "sports", "high_school_physics"],
    "notes": ["", "I checked this one twice.", ""],
    "title": "",
    "content": TEXTS,
}


def test_metadata_is_no_second_text(saved):
    found = saved({"text": TEXTS, **METADATA})
    assert [(example["text"], "text_pair" in example) for example in found] == [
        (text, False) for text in TEXTS
    ]


def test_columns_whose_roles_are_clear_raise_no_question(read):
    prose = "It is all in here."
    for task, record in [
        (TASK, {"premise": "a", "hypothesis": "b", "explanation": prose}),
        ("question-answering", {"question": "a", "context": "b", "title": prose}),
        ("token-classification", {"tokens": ["a"], "text": prose}),
    ]:
        assert len(read(json.dumps(record), "a.jsonl", task)) == 1


def test_token_ids_are_read_where_no_column_is_called_a_text(read):
    record = {"question": "Who?", "context": "Marta did.", "input_ids": [5, 6]}
    assert read(json.dumps(record), "a.jsonl") == [{"input_ids": [5, 6]}]


def test_a_prompt_with_other_text_needs_a_template_or_its_name(saved):
    cells = {"instruction": TEXTS, "input": ["", "Oslo", ""], "output": "Yes, it is so."}
    found = pickle.loads(pickle.dumps(saved(cells, "text-generation")))
    plain = TextGenerationProcessor()
    assert plain.encode(found[0])["prompt"] == TEXTS[0]
    with pytest.raises(InputError, match="'instruction' and 'input'.*template"):
        plain.encode(found[1])
    filled = TextGenerationProcessor(template="{instruction} {input}").encode(found[1])
    assert filled["prompt"] == f"{TEXTS[1]} Oslo"
    named = saved(cells, "text-generation", columns={"text": "instruction"})
    assert plain.encode(named[1])["prompt"] == TEXTS[1]


FLAGS = {"id": [7, 8, 9], "text": TEXTS, "funny": [1, 0, 1], "sad": [0.0, 0.0, 1.0], "long": False}


@pytest.mark.parametrize("label", [None, "funny, sad,long", ["funny", "Sad", 5], "3,4,5"])
def test_a_column_for_each_label(saved, label):
    found = saved(FLAGS, labels=True, columns=label and {"label": label})
    assert [example["label"] for example in found] == [["funny"], [], ["funny", "sad"]]


def test_label_columns_are_not_guessed_beside_a_likelier_label(saved):
    assert saved(FLAGS | {"sentiment": "good"})[0]["label"] == "good"
    with pytest.raises(InputError, match="found no label column.*--label-column a,b,c"):
        saved(FLAGS | {"stars": [5, 2, 3]}, labels=True)
    assert "label" not in saved(FLAGS, labels=False)[0]


def test_one_of_several_label_columns_suits_only_a_binary_model(saved):
    first = saved(FLAGS, columns={"label": "funny"})[0]
    assert TextClassificationProcessor(labels=["no", "yes"]).target(first) == 1
    options = {"labels": ["funny", "sad", "long"], "problem_type": "multi_label_classification"}
    with pytest.raises(InputError, match="--label-column a,b,c"):
        TextClassificationProcessor(**options).target(first)


@pytest.mark.parametrize(
    ("content", "label", "message"),
    [
        ("text,a,b\nx,1,0\ny,0,-1\n", "a,b", "csv:3: the label's column 'b' should be 0 or 1"),
        ("text,a,b\nx,1,0\ny,0,n/a\nz,0,1\n", None, "csv:3: the label's column 'b'"),
        ("text,a,b\nx,1,0\ny,,1\n", None, "csv:3: the label's column 'a'"),
        ("text,a,b\nx,1,0\n", "a,c", "no column is called 'c'"),
        ("so good,1,0\nso bad,0,1\n", "2,3", "they need a header"),
    ],
)
def test_bad_label_columns(read, content, label, message):
    with pytest.raises(InputError, match=message):
        read(content, labels=True, columns=label and {"label": label})


def test_a_column_with_a_comma_in_its_name_is_one_column(read):
    found = read('text,"mood, final"\nx,pos\n', columns={"label": "mood, final"})
    assert found == [{"text": "x", "label": "pos"}]


def test_one_label_in_a_list_stays_a_list(read):
    expected = [{"text": "a", "label": ["neg"]}]
    assert read('{"text": "a", "label": ["neg"]}\n', "a.jsonl") == expected
    assert read("text,label\na,['neg']\n") == expected


def test_a_named_field_that_a_record_leaves_out_is_empty(read):
    content = '{"text": "a", "intents": ["pin"]}\n{"text": "b"}\n'
    options = {"name": "a.jsonl", "columns": {"label": "intents"}}
    assert read(content, **options) == [{"text": "a", "label": ["pin"]}, {"text": "b"}]
    with pytest.raises(InputError, match=r"jsonl:2: the label is empty.*write \[\]"):
        read(content, labels=True, **options)


def test_an_empty_text_is_predicted_but_not_scored(saved, caplog):
    cells = {"text": ["a", None, "b"], "label": ["x", "y", "z"]}
    assert [example["text"] for example in saved(cells, labels=False)] == ["a", "", "b"]
    assert "the text is empty" in caplog.text
    with pytest.raises(InputError, match="the text is empty; fill it in"):
        saved(cells)
