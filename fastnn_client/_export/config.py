"""A model's config.pbtxt, and the record that it holds of each version."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from fastnn_client._errors import InputError
from fastnn_client._protocol.served_model import (
    CHECKPOINT_FOLDER,
    FORMAT_PARAMETER,
    FORMAT_VERSION,
    RECORD_FILE,
    TOKENIZER_PARAMETER_PREFIX,
    VERSION_PARAMETER_PREFIX,
    VersionRecord,
    read_record,
)
from fastnn_client.processors.packed_tokenizer import pack, tokenizer_files

ModelConfig = Any  # tritonclient's message, which has no type stubs


def read_config(folder: Path) -> ModelConfig:
    """Read the config in a model's folder. One that is absent is empty, as Triton may infer it."""
    path, config = folder / "config.pbtxt", model_config_pb2.ModelConfig()
    if path.is_file():
        try:
            text_format.Parse(path.read_text(encoding="utf-8"), config)
        except (text_format.ParseError, UnicodeDecodeError) as error:
            raise InputError(f"{path} is not a valid model config: {error}") from None
    return config


def write_config(folder: Path, config: ModelConfig) -> None:
    text = text_format.MessageToString(config, use_short_repeated_primitives=True)
    (folder / "config.pbtxt").write_text(text, encoding="utf-8")


def parameters_of(config: ModelConfig) -> dict[str, str]:
    return {key: value.string_value for key, value in config.parameters.items()}


def check_format(folder: Path) -> None:
    found = parameters_of(read_config(folder)).get(FORMAT_PARAMETER, "1")
    if not found.isdecimal() or int(found) > FORMAT_VERSION:
        raise InputError(
            f"{folder} was exported in format {found}, and this fastnn-client reads up to "
            f"{FORMAT_VERSION}: upgrade fastnn-client"
        )


def version_numbers(folder: Path) -> list[int]:
    """The versions in a model's folder, oldest first."""
    names = (entry.name for entry in folder.glob("[0-9]*") if entry.is_dir())
    return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]*", name))


def version_records(folder: Path, config: ModelConfig) -> dict[int, VersionRecord]:
    """The record of each version. Its own file wins, as folders get moved and renumbered."""
    records, parameters = {}, parameters_of(config)
    for number in version_numbers(folder):
        if (file := folder / str(number) / RECORD_FILE).is_file():
            record = VersionRecord.from_json(file.read_bytes(), str(file))
            needs_code = any("auto_map" in settings for settings in record.settings.values())
            if (
                record.format == 2
                or needs_code
                or (record.tokenizer and not record.tokenizer_files)
            ):
                record = replace(record, folder=str(file.parent.resolve()))
            records[number] = record
        else:
            records[number] = read_record(parameters, number)
    return records


def set_records(config: ModelConfig, records: Mapping[int, VersionRecord], folder: Path) -> None:
    """Make `config` hold these records of the model `folder` alone, each with its tokenizer."""
    before = parameters_of(config)
    for key in before:
        if key.startswith((VERSION_PARAMETER_PREFIX, TOKENIZER_PARAMETER_PREFIX)):
            del config.parameters[key]
    general = parameters_of(config)
    for number, record in records.items():
        if record != read_record(general, number):
            config.parameters[f"{VERSION_PARAMETER_PREFIX}{number}"].string_value = record.to_json()
        if record.tokenizer_files:
            key = TOKENIZER_PARAMETER_PREFIX + record.tokenizer_files
            if key not in before:  # the version was copied here from another model
                before[key] = pack(tokenizer_files(folder / str(number) / CHECKPOINT_FOLDER))
            config.parameters[key].string_value = before[key]
