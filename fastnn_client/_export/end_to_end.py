"""Checks a written model from raw examples to answers, through the processor that will call it."""

from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from fastnn_client._errors import FastNNError, InputError
from fastnn_client._export.conversion import Converted, require_equal
from fastnn_client._export.signature import Batch, Flattened, Port
from fastnn_client._protocol.served_model import (
    TOKENIZER_PARAMETER_PREFIX,
    VERSION_PARAMETER_PREFIX,
    ServedModel,
    VersionRecord,
)
from fastnn_client._protocol.spec import ModelSpec, TensorSpec
from fastnn_client.processors.base import Processor

_TEXTS = (
    "The film was good.",
    " Who built the tower? Marta Olsen did, in 1889, and it's still the city's tallest.\n",
    "A river flows slowly through the old town, and few people who live there find it dull. " * 30,
)
_RATE = 16_000


def processor_of(
    kind: type[Processor[Any]], converted: Converted, record: VersionRecord, packed: str | None
) -> Processor[Any] | None:
    """The one that a client will build. A version without a tokenizer or its like has none."""
    parameters = (
        (f"{VERSION_PARAMETER_PREFIX}1", record.to_json()),
        (f"{TOKENIZER_PARAMETER_PREFIX}{record.tokenizer_files}", packed or ""),
    )
    inputs, outputs = (tuple(map(_spec, ports)) for ports in (converted.inputs, converted.outputs))
    spec = ModelSpec("export", ("1",), "", inputs, outputs, _parameters=parameters)
    with suppress(FastNNError):
        return kind.from_client(ServedModel(spec, "1"))
    return None


def check_answers(
    processor: Processor[Any], module: Flattened, converted: Converted, checkpoint: str
) -> list[Batch]:
    """Run each example alone, and then all together. Gives the batches that were used."""
    examples, batches, results = _examples(processor), [], []
    try:
        for rows in dict.fromkeys([1, min(processor.batch_rows or len(examples), len(examples))]):
            for batch in processor.process_batch(examples, rows):
                batches.append(inputs := {name: batch[name] for name in module.example})
                given = dict(zip(module.output_names, converted.run(inputs), strict=True))
                require_equal(module.run(inputs), list(given.values()), inputs)
                results += processor.process_output_batch(given, batch)
    except (InputError, KeyError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{processor.task} cannot use this export: {error}. To export it all the same, name "
            "its outputs with output_names"
        ) from error
    processor.head.check(checkpoint, examples, results[: len(examples)])
    return batches


def _examples(processor: Processor[Any]) -> list[dict[str, Any]]:
    random = np.random.default_rng(0)
    colours = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8))
    noise = random.normal(0, 0.1, _RATE).astype(np.float32)
    samples: dict[str, Any] = {
        "text": _TEXTS,
        "context": _TEXTS,
        "question": ["Who?"] * len(_TEXTS),
        "image": [colours.resize(size) for size in ((320, 240), (200, 250))],
        "audio": [{"array": noise[:size], "sampling_rate": _RATE} for size in (_RATE // 2, _RATE)],
    }
    assert processor.file_columns
    roles = [role for role in processor.file_columns.inputs if role in samples]
    rows = zip(*(samples[role] for role in roles), strict=True)
    return [dict(zip(roles, row, strict=True)) for row in rows]


def _spec(port: Port) -> TensorSpec:
    return TensorSpec(port.name, port.datatype, port.shape)
