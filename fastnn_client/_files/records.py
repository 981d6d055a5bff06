"""Turns the values of one row or record into the example that a processor takes."""

import ast
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastnn_client._files.cells import (
    as_list,
    clean_text,
    exact_text,
    number,
    shown,
    written_list,
)
from fastnn_client._files.columns import IMAGE_TASKS, find_columns
from fastnn_client._files.options import ReadOptions
from fastnn_client._values import tasks
from fastnn_client._values.errors import InputError
from fastnn_client._values.folding import fold

Example = dict[str, Any]

BOX_FIELDS = ("boxes", "iscrowd", "area")


@contextmanager
def errors_at(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def example_from_record(record: object, source: str, options: ReadOptions) -> Example:
    """Build from a JSON object or a Parquet row."""
    if isinstance(record, str):
        record = {"image" if options.task in IMAGE_TASKS else "text": record}
    if not isinstance(record, dict):
        raise InputError(f"{source}: expected an object with named fields, not {shown(record)}")
    roles = find_columns(list(record), options.task, options.columns, options.labels, source)
    cells = list(record.values())
    values = {role: cells[place] for role, place in roles.items()}
    values |= {field: record[field] for field in BOX_FIELDS if field in record}
    return build_example(values, source, options)


def build_example(
    values: Mapping[str, Any], source: str, options: ReadOptions, *, typed: bool = True
) -> Example:
    """Build from values by role. `typed` is false where the format has only text."""
    example: Example = {"source": source}
    with errors_at(source):
        if (name := values.get("id")) is not None and str(name).strip():
            example["id"] = _id(name)
        inputs, labels = _BUILDERS[options.task]
        example |= inputs(values, options)
        label = values.get("label")
        unanswerable = options.task == tasks.QUESTION_ANSWERING and label == ""
        if unanswerable or not (label is None or label == ""):
            if options.task == tasks.QUESTION_ANSWERING and not typed:
                label = _written_answers(str(label))
            example |= labels(label, {**values, **example}, options)
        elif options.labels:
            raise InputError("the label is empty")
    if "tokens" in example:
        example.pop("text", None)
    return example


def mapped_label(label: object, options: ReadOptions) -> Any:
    """One label, checked, and renamed if the caller asked for that."""
    if isinstance(label, str):
        label = unicodedata.normalize("NFKC", clean_text(label, "label"))
    elif isinstance(label, float):
        number(label, "label")
    elif not isinstance(label, int):
        raise InputError(f"a label should be a name or a number, not {shown(label)}")
    return options.label_map.get(fold(str(label)), label) if options.label_map else label


def find_image(name: str, options: ReadOptions, *others: Path) -> str:
    """The path of an image that a file names, which starts from that file's folder."""
    folders = [options.image_folder] if options.image_folder else [options.path.parent, *others]
    for path in (folder / spelling for folder in folders for spelling in _spellings(name)):
        try:
            if path.is_file():
                return str(path)
        except OSError:  # a name too long for the file system, say
            continue
    raise InputError(
        f"there is no image {shown(name)} in {folders[0]}; name their folder with --image-folder"
    )


def _id(value: object) -> int | str:
    if isinstance(value, float) and value.is_integer():  # as pandas writes a column with gaps
        return int(value)
    return value if isinstance(value, int) else exact_text(str(value), "id")


def _spellings(name: str) -> tuple[str, str]:
    return name, name.replace("\\", "/")


def _texts(values: Mapping[str, Any], options: ReadOptions) -> Example:
    roles = [role for role in ("text", "text_pair") if role in values]
    return {role: clean_text(values[role], role) for role in roles}


def _question(values: Mapping[str, Any], options: ReadOptions) -> Example:
    return {
        "question": clean_text(values["question"], "question"),
        "context": exact_text(values["context"], "context"),
    }


def _words(values: Mapping[str, Any], options: ReadOptions) -> Example:
    text = values["text"]
    words = written_list(text) if isinstance(text, str) else text
    if isinstance(words, list) and words:
        # A token may be a space, as spaCy makes them.
        return {"tokens": [word if word == " " else clean_text(word, "token") for word in words]}
    return {"text": exact_text(text, "text")}


def _image(values: Mapping[str, Any], options: ReadOptions) -> Example:
    image = values["image"]
    if isinstance(image, dict):  # how Hugging Face stores one
        image = image.get("bytes") or image.get("path")
    if isinstance(image, bytes):
        return {"image": image}
    return {"image": find_image(exact_text(image, "image's path").strip(), options)}


def _class(label: Any, values: Mapping[str, Any], options: ReadOptions) -> Example:
    several = written_list(label) if isinstance(label, str) else label
    if isinstance(several, list):
        return {"label": [mapped_label(item, options) for item in several]}
    return {"label": mapped_label(label, options)}


def _score(label: Any, values: Mapping[str, Any], options: ReadOptions) -> Example:
    if "text_pair" not in values:
        return {}  # only a pair has a similarity
    return {"label": number(mapped_label(label, options), "score")}


def _answers(label: Any, values: Mapping[str, Any], options: ReadOptions) -> Example:
    if isinstance(label, dict):
        label = label.get("text")
    answers = label if isinstance(label, list) else [] if label == "" else [label]
    texts = [item.get("text") if isinstance(item, dict) else item for item in answers]
    return {"answers": [exact_text(text, "answer") for text in texts]}


def _written_answers(cell: str) -> Any:
    if cell.startswith(("{'", '{"', "[{")):
        try:
            return ast.literal_eval(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise InputError(f"cannot read the answers {shown(cell)}; write them as JSON") from None
    answers = written_list(cell)
    return cell if answers is None else answers


def _tags(label: Any, values: Mapping[str, Any], options: ReadOptions) -> Example:
    if isinstance(label, str) and written_list(label) is None:
        label = label.split()
    tags = [mapped_label(tag, options) for tag in as_list(label, "tags")]
    tokens = values.get("tokens") or str(values["text"]).split()
    if len(tokens) != len(tags):
        raise InputError(f"there are {len(tokens)} tokens but {len(tags)} tags")
    return {"tokens": tokens, "tags": tags}


def _boxes(label: Any, values: Mapping[str, Any], options: ReadOptions) -> Example:
    fields: Example = {"labels": [mapped_label(item, options) for item in as_list(label, "labels")]}
    boxes = as_list(values.get("boxes"), "boxes")
    fields["boxes"] = [[number(edge, "box") for edge in as_list(box, "box")] for box in boxes]
    for name in BOX_FIELDS[1:]:
        if values.get(name) is not None:
            fields[name] = [number(item, name) for item in as_list(values[name], name)]
    if len({len(items) for items in fields.values()}) > 1:
        counts = ", ".join(f"{len(items)} {name}" for name, items in fields.items())
        raise InputError(f"the lists differ in length: {counts}")
    return fields


_BUILDERS: dict[str, tuple[Callable[..., Example], Callable[..., Example]]] = {
    tasks.QUESTION_ANSWERING: (_question, _answers),
    tasks.TEXT_CLASSIFICATION: (_texts, _class),
    tasks.TOKEN_CLASSIFICATION: (_words, _tags),
    tasks.EMBEDDING: (_texts, _score),
    tasks.IMAGE_CLASSIFICATION: (_image, _class),
    tasks.OBJECT_DETECTION: (_image, _boxes),
}
