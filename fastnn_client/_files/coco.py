"""COCO's detection annotations."""

from collections.abc import Iterator
from typing import Any

from fastnn_client._errors import InputError
from fastnn_client._files.options import ReadOptions, errors_at
from fastnn_client._files.records import Example, read_id, with_kept
from fastnn_client.processors.cells import as_list, exact_text, number, objects, shown
from fastnn_client.processors.examples import Place

_FIELDS = ("boxes", "labels", "iscrowd", "area")


def read_coco(document: dict[str, Any], options: ReadOptions) -> Iterator[Example]:
    path, detecting = options.path, "coco" in options.wanted.layouts or options.any_columns
    if options.labels or options.wanted.main != "image":
        options.require_layout("coco", "is a COCO file, which is")
    options.refuse_columns("COCO JSON")
    images = _by_id(document, "images", options)
    labelled = "annotations" in document if options.labels is None else options.labels
    found = _annotations(document, images, options) if labelled and detecting else {}
    # COCO's own layout has annotations/instances_val2017.json beside val2017/.
    split, root = path.stem.rpartition("_")[2], path.absolute().parent.parent
    folders = (path.parent / "images", path.parent / split, root / split, root / "images" / split)
    reader = options.cell_reader(True, *folders)
    options.stated_rows = len(images)
    for place, (key, image) in enumerate(images.items()):
        source = Place(f"{path}, images[{place}]")
        with errors_at(source):
            file = reader.file(image.get("file_name"), "image")
            example: Example = {"source": source, "id": key, "image": file}
            if key in found and image.get("width") and image.get("height"):
                example |= {side: round(number(image[side], side)) for side in ("width", "height")}
        yield with_kept(example | found.get(key, {}), options)


def _annotations(
    document: dict[str, Any], images: dict[int | str, Any], options: ReadOptions
) -> dict[int | str, Example]:
    label, categories = options.cell_reader().label, _by_id(document, "categories", options)
    with errors_at(f"{options.path}, categories"):
        names = {key: label(exact_text(one.get("name"), "name")) for key, one in categories.items()}
    found: dict[int | str, Example] = {key: {field: [] for field in _FIELDS} for key in images}
    for place, entry in enumerate(objects(document, "annotations", str(options.path))):
        with errors_at(f"{options.path}, annotations[{place}]"):
            image, category = _key(entry.get("image_id")), _key(entry.get("category_id"))
            if image not in images:
                raise InputError(f"no image has the id {shown(image)}")
            if category not in names:
                raise InputError(f"no category has the id {shown(category)}")
            box = [number(value, "bbox value") for value in as_list(entry.get("bbox"), "bbox")]
            if len(box) != 4 or min(box[2:]) < 0:
                raise InputError(f"a bbox is [x, y, width, height], not {shown(box)}")
            x, y, width, height = box
            area = width * height if entry.get("area") is None else number(entry["area"], "area")
            crowd = bool(number(entry.get("iscrowd") or 0, "iscrowd"))
        values = ([x, y, x + width, y + height], names[category], crowd, area)
        for field, value in zip(_FIELDS, values, strict=True):
            found[image][field].append(value)
    return found


def _by_id(document: dict[str, Any], kind: str, options: ReadOptions) -> dict[int | str, Any]:
    entries = {}
    for place, entry in enumerate(objects(document, kind, str(options.path))):
        with errors_at(f"{options.path}, {kind}[{place}]"):
            if (key := _key(entry.get("id"))) in entries:
                raise InputError(f"the id {shown(key)} is used twice")
        entries[key] = entry
    return entries


def _key(value: object) -> int | str:
    """An id, the same whether it was written as 7, 7.0 or "7"."""
    key = read_id(value)
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
