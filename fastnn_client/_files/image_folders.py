"""A folder of images, labelled by the folders inside it, or a single image."""

from collections.abc import Iterator

from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, errors_at
from fastnn_client._values.errors import InputError


def read_images(options: ReadOptions) -> Iterator[Example]:
    root = options.path
    if not options.wanted.suffixes:
        kind = "a folder" if root.is_dir() else "an image"
        raise InputError(f"{root} is {kind}, but {options.task} reads a file of text")
    options.refuse_columns("images")
    classifying = "class-folders" in options.wanted.layouts
    if options.labels and not classifying:
        raise InputError(f"{root} has no boxes to score against; give a COCO JSON file")

    from fastnn_client.processors._shared.images import find_images  # it imports torch

    for example in find_images(root, options.note):
        label = example.pop("label", None)
        if label is not None and classifying and options.labels is not False:
            with errors_at(example["source"]):
                example["label"] = options.cell_reader().label(label)
        elif options.labels:
            raise InputError(
                f"{example['source']} has no label; put each image in a folder named for its class"
            )
        yield example
