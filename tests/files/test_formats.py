import json
import os
import sys

import pytest
from PIL import Image

from fastnn_client import InputError, read_examples
from fastnn_client.processors.examples import Place

RECORDS = [{"id": 1, "text": "Café", "label": "pos"}, {"id": 2, "text": "Dull", "label": 0}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
NER, QA, BOXES = "token-classification", "question-answering", "object-detection"


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        LINES.encode("cp1252"),
        LINES.replace('"text"', '"Sentence"').replace("1,", "1.0,"),
        json.dumps(RECORDS),
        json.dumps({"data": RECORDS}, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
)
def test_json_records_in_any_form(read, content, name):
    assert read(content, name) == RECORDS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"text": "a", "label": 1,}', "not valid JSON"),
        ('{"text": null, "label": 1}', "the text is empty"),
        ('{"text": "a"}', "found no label column"),
        ('{"text": "a", "label": NaN}', "the label should be a finite number"),
        ('{"text": "\\ud83d", "label": 1}', "the text holds half of a surrogate pair"),
        ("[1, 2]", "expected an object"),
    ],
)
def test_a_bad_record_is_named_by_its_line(read, line, message):
    with pytest.raises(InputError, match=f"a.jsonl:4: {message}"):
        read(f"{LINES}\n{line}\n", "a.jsonl", labels=True)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "more",
    [
        {"data": []},
        {"data": ["x", "y"]},
        {"data": [{"paragraphs": []}]},
        {"images": [{"file_name": "a.png"}], "categories": []},
    ],
)
def test_a_field_does_not_make_a_record_a_dataset(read, name, count, more):
    line = json.dumps({"text": "Dull", **more}) + "\n"
    assert read(line * count, name) == [{"text": "Dull"}] * count


def test_ignored_labels_are_not_checked(read):
    assert read('{"text": "a", "label": {}}\n', "a.jsonl", labels=False) == [{"text": "a"}]


def test_squad_keeps_the_context_as_it_is(read):
    qas = [
        {"id": "a", "question": " Who? ", "answers": [{"text": "Zoe\u0308", "answer_start": 1}]},
        {"id": "b", "question": "Why?", "answers": [], "is_impossible": True},
    ]
    content = json.dumps({"data": [{"paragraphs": [{"context": " Zoe\u0308 ", "qas": qas}]}]})
    assert read(content, "squad.json", QA) == [
        {"id": "a", "question": "Who?", "context": " Zoe\u0308 ", "answers": ["Zoe\u0308"]},
        {"id": "b", "question": "Why?", "context": " Zoe\u0308 ", "answers": []},
    ]
    with pytest.raises(InputError, match="is a SQuAD file"):
        read(content, "squad.json")
    with pytest.raises(InputError, match=r"paragraphs\[0\].qas\[1\]: the question is empty"):
        read(content.replace("Why?", ""), "squad.json", QA)


CONLL = '-DOCSTART- O\n\nZoë B-PER\nran O\n\n\n# O\n" O\n, O\nOslo I-LOC'
SENTENCES = [
    {"tokens": ["Zoë", "ran"], "tags": ["B-PER", "O"]},
    {"tokens": ["#", '"', ",", "Oslo"], "tags": ["O", "O", "O", "I-LOC"]},
]


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a.tsv", "eng.testb"])
@pytest.mark.parametrize(
    "content",
    [
        CONLL,
        CONLL.replace(" ", "\t"),
        CONLL.replace(" ", "  NN I-NP "),
        CONLL.replace("\n", " \r\n").encode("utf-16"),
        CONLL.encode("cp1252"),
        CONLL.replace("Zoë", "# sent_id = 1\nZoë"),
        CONLL.replace("-DOCSTART- O\n", "Token Tag"),
    ],
)
def test_conll_in_any_form(read, content, name):
    assert read(content, name, NER, labels=True) == SENTENCES


def test_conll_with_numbered_tokens_and_bare_tags(read):
    found = read("1\tNew York\tLOC\t-\n2\twon\tO\t-\n3\tit\tO\t-\n", "a.txt", NER)
    assert found == [{"tokens": ["New York", "won", "it"], "tags": ["LOC", "O", "O"]}]


def test_conll_whose_first_tokens_are_numbers(read):
    found = read("1 CD B-NP O\n2 CD I-NP O\nOslo NNP I-NP B-LOC\n", "a.conll", NER)
    assert found == [{"tokens": ["1", "2", "Oslo"], "tags": ["O", "O", "B-LOC"]}]


@pytest.mark.parametrize("name", ["a.conllu", "a.txt"])
@pytest.mark.parametrize("columns", [None, {"text": 2, "label": 4}])
def test_conllu(read, name, columns):
    rows = ["1-2 Al _", "1 A ADP", "2 el DET", "2.1 fue VERB", "3 10~000 NUM", "4 # SYM"]
    lines = ["# text = this comment has as many as ten", "#newpar"]
    for number, word, tag in map(str.split, rows):
        lines.append("\t".join([number, word.replace("~", " "), "_", tag, *"______"]))
    expected = {"tokens": ["A", "el", "10 000", "#"], "tags": ["ADP", "DET", "NUM", "SYM"]}
    assert read(("\n".join(lines) + "\n\n") * 2, name, NER, columns=columns) == [expected] * 2


def test_conll_line_without_a_tag(read):
    with pytest.raises(InputError, match=r"a.txt:4: the line has 1 column"):
        read(CONLL.replace("ran O", "ran"), "a.txt", NER)


@pytest.mark.parametrize("task", ["text-classification", NER, "embedding"])
@pytest.mark.parametrize(
    "lines",
    [
        ["Well, it is fine.", "No, it is not.", "Yes, it is."],
        ['"Go", he said', "[laughs] fine", "O captain", "Review"],
        ["It cost 1,000", "We paid 2,500", "They want 3,750"],
        ["We met in Paris, 1999", "We wed in Rome, 2004", "We left Oslo, 2010"],
        ["Thanks, John", "Goodbye, John", "See you, John", "Fine, review"],
        ["one"],
    ],
)
def test_prose_is_plain_text(read, lines, task):
    assert read("\n\n".join(lines), "a.txt", task) == [{"text": line} for line in lines]


def test_a_table_saved_as_text_needs_no_header(read):
    found = read("It is fine,1\nIt is not,0\nSo so,1\n", "a.txt")
    assert found[1] == {"text": "It is not", "label": "0"}


def test_plain_text_has_no_labels_or_columns(read):
    with pytest.raises(InputError, match="plain text, which has no labels"):
        read("It is fine.\nIt is not.\n", "a.txt", labels=True)
    with pytest.raises(InputError, match="--text-column cannot apply"):
        read("It is fine.\n", "a.txt", format="text", columns={"text": "a"})


def test_parquet_gives_class_names_for_ids(tmp_path):
    import datasets

    tags = datasets.Sequence(datasets.ClassLabel(names=["O", "B-LOC"]))
    features = datasets.Features(tokens=datasets.Sequence(datasets.Value("string")), ner_tags=tags)
    rows = {"tokens": [["in", "Oslo"]] * 99 + [["x"]], "ner_tags": [[0, 1]] * 100}
    datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "a.bin")
    examples = iter(read_examples(tmp_path / "a.bin", NER))
    assert next(examples)["tags"] == ["O", "B-LOC"]
    with pytest.raises(InputError, match="row 100: there are 1 tokens but 2 tags"):
        list(examples)


def test_parquet_names_its_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(Exception, match=r"\[parquet\]"):
        read(b"PAR1", "a.parquet")


def test_image_folder(tmp_path, caplog):
    for name in ("dog/b.JPG", "cat/deep/a.png", "cat/._a.png", "cat/notes.txt", "cat/c.heic"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    examples = read_examples(tmp_path, "image-classification", labels=True)
    expected = [(str(tmp_path / "cat/deep/a.png"), "cat"), (str(tmp_path / "dog/b.JPG"), "dog")]
    for _ in range(2):
        assert [(example["image"], example["label"]) for example in examples] == expected
    assert caplog.text.count("c.heic") == 1
    with pytest.raises(InputError, match="b.JPG has no label"):
        list(read_examples(tmp_path / "dog/b.JPG", "image-classification", labels=True))


def test_image_paths_start_at_the_file(read, tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    expected = [{"image": str(tmp_path / "a.png"), "label": "cat"}]
    for content in ("file_name,class\na.png,cat\n", "a.png,cat\n"):
        assert read(content, task="image-classification") == expected
    with pytest.raises(InputError, match="csv:2: there is no image 'b.png'.*--image-folder"):
        read("image,label\nb.png,cat\n", task="image-classification")


def test_clips_lie_in_the_named_folder_or_in_clips(read, tmp_path):
    for folder, options in [("clips", {}), ("other", {"media_folder": tmp_path / "other"})]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.mp3").touch()
        found = read("path\tsentence\na.mp3\tHello\n", "a.tsv", "speech-recognition", **options)
        assert found == [{"audio": str(tmp_path / folder / "a.mp3"), "text": "Hello"}]


def test_every_reader_marks_its_places(tmp_path, own_task):
    coco = {"images": [{"id": 7, "file_name": "a.png"}], "categories": []}
    for name, content, task in [
        ("a.png", "", "image-classification"),
        ("a.csv", "text\nfine\n", "embedding"),
        ("a.csv", "source,target\na,b\n", own_task),
        ("a.txt", "It is fine.\n", "embedding"),
        ("a.jsonl", LINES, "embedding"),
        ("a.conll", CONLL, NER),
        ("a.json", json.dumps(coco), BOXES),
    ]:
        (tmp_path / name).write_text(content)
        examples = read_examples(tmp_path / name, task)
        first = next(iter(examples))
        places = [first.get("row_source", first["source"]), *first.get("tag_sources", ())]
        assert {type(place) for place in places} == {Place} and examples.path == tmp_path / name


def test_a_bad_record_waits_for_its_turn(tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES + '{"text": "cut')
    examples = iter(read_examples(tmp_path / "a.jsonl", "embedding"))
    assert [next(examples)["id"], next(examples)["id"]] == [1, 2]
    with pytest.raises(InputError, match="jsonl:3: not valid JSON"):
        next(examples)


def test_coco(read, tmp_path):
    for folder in ("annotations", "val2017"):
        (tmp_path / folder).mkdir()
    image = tmp_path / "val2017/a.png"
    image.touch()
    box = {"image_id": "7", "category_id": 17.0, "bbox": [1, 2, 3, 4], "iscrowd": 1}
    coco = {
        "images": [{"id": 7, "file_name": "a.png"}, {"id": 8, "file_name": "a.png"}],
        "categories": [{"id": 17, "name": "cat"}],
        "annotations": [box],
    }
    name = "annotations/instances_val2017.json"
    first, second = read(json.dumps(coco), name, BOXES)
    objects = {"boxes": [[1, 2, 4, 6]], "labels": ["cat"], "iscrowd": [True], "area": [12]}
    assert first == {"id": 7, "image": str(image), **objects}
    assert second["boxes"] == second["labels"] == []
    box["image_id"] = 9
    with pytest.raises(InputError, match=r"annotations\[0\]: no image has the id 9"):
        read(json.dumps(coco), name, BOXES)


def test_wrong_arguments_fail_at_once(tmp_path):
    (tmp_path / "reviews.csv").touch()
    os.mkfifo(tmp_path / "pipe")
    for name, options, message in [
        ("reveiws.csv", {}, "did you mean .*reviews.csv"),
        ("pipe", {}, "save it to a file"),
        ("reviews.csv", {"format": "xls"}, "unknown format"),
        ("reviews.csv", {"encoding": "hex"}, "unknown encoding"),
        ("reviews.csv", {"columns": {"question": "a"}}, "reads no 'question' column"),
    ]:
        with pytest.raises(InputError, match=message):
            read_examples(tmp_path / name, "embedding", **options)


@pytest.mark.parametrize(
    ("name", "task", "count"),
    [
        ("squad/xquad.en.json", QA, 1190),
        ("squad/dev-v2.0.json", QA, 11873),
        ("wikigold/wikigold.conll.txt", NER, 1696),
        ("images/coco/instances.json", BOXES, 5),
    ],
)
def test_public_data_is_read_whole(shared_data, name, task, count):
    assert sum(1 for _ in read_examples(shared_data / name, task, labels=True)) == count
