"""A model's config.pbtxt."""

import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from fastnn_client._errors import InputError
from fastnn_client._protocol.served_model import FORMAT_PARAMETER, FORMAT_VERSION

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
