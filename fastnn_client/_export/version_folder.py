"""Keeps a version's labels and tokenizer in its folder, and its record in the shared config."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastnn_client._export.config import ModelConfig, parameters_of, version_numbers
from fastnn_client._protocol.served_model import (
    CHECKPOINT_FOLDER,
    RECORD_FILE,
    VERSION_PARAMETER_PREFIX,
    VersionRecord,
    read_record,
)


def keep_checkpoint(
    version: Path,
    record: VersionRecord,
    source: Path | None,
    config: Mapping[str, Any] | None,
    trust_remote_code: bool,
) -> VersionRecord:
    """Copy `source` without its weights into a version's folder, and complete the record.

    `config` is that of a model in memory, which may have left its checkpoint's behind.
    """
    from fastnn_client.processors import checkpoints
    from fastnn_client.processors.served_checkpoint import tokenizer_fingerprint

    (folder := version / CHECKPOINT_FOLDER).mkdir()
    if source is not None:
        checkpoints.copy_without_weights(source, folder)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    settings = checkpoints.all_settings(folder)
    settings["config.json"].pop("label2id", None)  # id2label says the same
    record = replace(record, settings=settings)
    with suppress(Exception):  # it may have no tokenizer, and transformers says so in many ways
        tokenizer, _ = checkpoints.load_text_checkpoint(folder, trust_remote_code)
        record = replace(record, tokenizer=tokenizer_fingerprint(tokenizer))
    return record


def save_record(version: Path, record: VersionRecord) -> VersionRecord:
    """Write the record into a version's folder, once the model's files are there."""
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, version.iterdir())):
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    record = replace(record, weights=digest.hexdigest()[:32])
    (version / RECORD_FILE).write_text(record.to_json(), encoding="utf-8")
    return record


def version_records(folder: Path, config: ModelConfig) -> dict[int, VersionRecord]:
    """The record of each version. Its own file wins, as folders get moved and renumbered."""
    records, parameters = {}, parameters_of(config)
    for number in version_numbers(folder):
        if (file := folder / str(number) / RECORD_FILE).is_file():
            record = VersionRecord.from_json(file.read_bytes(), str(file))
            records[number] = replace(record, folder=str(file.parent.resolve()))
        else:
            records[number] = read_record(parameters, number)
    return records


def set_records(config: ModelConfig, records: Mapping[int, VersionRecord]) -> None:
    """Make `config` hold these records alone. One that its other parameters imply is left out."""
    for key in [key for key in config.parameters if key.startswith(VERSION_PARAMETER_PREFIX)]:
        del config.parameters[key]
    general = parameters_of(config)
    for number, record in records.items():
        if record != read_record(general, number):
            config.parameters[f"{VERSION_PARAMETER_PREFIX}{number}"].string_value = record.to_json()
