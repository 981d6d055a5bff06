"""Which model answers: its version, its signature, and what its export recorded.

All versions share one config, so each has a parameter of its own there, which holds JSON.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fastnn_client._errors import InputError
from fastnn_client._protocol.spec import ModelSpec, TensorSpec

TASK_PARAMETER = "fastnn_task"
CHECKPOINT_PARAMETER = "fastnn_checkpoint"
FORMAT_PARAMETER = "fastnn_format"
VERSION_PARAMETER_PREFIX = "fastnn_version_"  # and the number: see VersionRecord
TOKENIZER_PARAMETER_PREFIX = "fastnn_tokenizer_"  # and a digest of the files that it holds

FORMAT_VERSION = 3
RECORD_FILE = "fastnn.json"  # in the version's folder
CHECKPOINT_FOLDER = "checkpoint"  # beside it: the checkpoint without its weights

# The names come from a server, and files are written under them. Others, such as a tokenizer's
# config, could name any file on this disk.
_MODULE_FOLDER = r"\w[\w.-]*"
_SETTINGS_FILE = re.compile(
    rf"({_MODULE_FOLDER}/)?config\.json|modules\.json|config_sentence_transformers\.json"
    r"|(preprocessor|processor|sentence_bert)_config\.json"
)
_OPTIONS = {"labels", "problem_type", "normalize", "similarity", "prompts", "include_prompt"}
_KINDS = {"format": int, "difference": float, "absent_inputs": list, "added_axis": list}
_KINDS |= {"settings": dict, "options": dict}


@dataclass(frozen=True)
class VersionRecord:
    """Everything is optional: most models record nothing.

    Attributes:
        format: The format in which the version was exported.
        task: What it is for.
        checkpoint: The Hub id that it was exported from. Before format 3, also a folder.
        revision: The commit of a Hub id.
        architecture: Its transformers class.
        weights: A digest that changes with its weights.
        tokenizer: Its tokenizer's fingerprint.
        settings: The checkpoint's small JSON files by name: labels, image settings, pooling.
        folder: Where the version's folder lies, in format 2 and on the local Triton.
        tokenizer_files: The digest under which the config holds its tokenizer.
        precision: `fp16` or `int8`, where its weights were made smaller.
        difference: How far that moved its outputs, as a share of the largest.
        absent_inputs: What the original also took, and what would have changed its answer.
        returns: How a plain module gave its outputs: `tensor`, `tuple`, `list` or `namedtuple`.
        added_axis: The outputs whose last axis, of size 1, is there only for Triton.
        options: The processor's options, for a model that takes raw text.
    """

    format: int | None = None
    task: str | None = None
    checkpoint: str | None = None
    revision: str | None = None
    architecture: str | None = None
    weights: str | None = None
    tokenizer: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    folder: str | None = None
    tokenizer_files: str | None = None
    precision: str | None = None
    difference: float | None = None
    absent_inputs: Sequence[str] = field(default_factory=list)
    returns: str | None = None
    added_axis: Sequence[str] = field(default_factory=list)
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def config(self) -> Mapping[str, Any]:
        """The checkpoint's `config.json`, or nothing."""
        config: Mapping[str, Any] = self.settings.get("config.json", {})
        return config

    @cached_property
    def labels(self) -> tuple[str, ...] | None:
        """The names of its labels, by id, if it has more than `LABEL_0`."""
        return label_names(self.config)

    def refuse_absent_inputs(self, batch: Mapping[Any, Any], model_name: str) -> None:
        """Other keys that a model lacks are left out of a request."""
        for name in self.absent_inputs:
            if batch.get(name) is not None:
                raise InputError(
                    f"model {model_name!r} was exported without the input {name}, which would "
                    f"change its answer. Leave it out, or export with an example= that has {name}"
                )

    def find_files(self) -> Path | None:
        """Its checkpoint's files, unless their folder is gone or holds another export by now."""
        if not self.folder:
            return None
        try:
            found = self.from_json(Path(self.folder, RECORD_FILE).read_bytes(), RECORD_FILE)
            files = Path(self.folder, CHECKPOINT_FOLDER)
            is_whole = all((files / name).is_file() for name in self.settings)
        except (OSError, ValueError, InputError):
            return None
        return files if is_whole and found == replace(self, folder=None) else None

    def to_json(self) -> str:
        values = {one.name: value for one in fields(self) if (value := getattr(self, one.name))}
        return json.dumps(values, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes, where: str) -> "VersionRecord":
        try:
            given = json.loads(text)
            known = {one.name for one in fields(cls)}
            values = {name: value for name, value in given.items() if name in known}
            for name, value in values.items():
                if not isinstance(value, _KINDS.get(name, str)):
                    raise ValueError(f"its {name} is a {type(value).__name__}")
            record = cls(**values)
            if not all(map(_SETTINGS_FILE.fullmatch, record.settings)):
                raise ValueError("its settings are not named as a checkpoint's JSON files")
            if not record.options.keys() <= _OPTIONS:
                raise ValueError("it has options that no export writes")
            paths = (module.get("path") for module in record.settings.get("modules.json", ()))
            if not all(re.fullmatch(f"({_MODULE_FOLDER})?", path or "") for path in paths):
                raise ValueError("one of its modules lies outside the checkpoint")
            if not isinstance(record.config, dict):
                raise ValueError("its config.json is no object")
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{where} is damaged ({error}): export the model again") from None
        return record


@dataclass(frozen=True)
class ServedModel:
    """One version of a served model. It is all that a processor knows of the server.

    Attributes:
        spec: Its description, in the model's own names.
        model_version: The version that answers. Empty where the server has no versions.
        input_names: Your names for inputs, mapped to the model's.
        output_names: Your names for outputs, mapped to the model's.
    """

    spec: ModelSpec
    model_version: str = ""
    input_names: Mapping[str, str] = field(default_factory=dict)
    output_names: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, client: Any) -> "ServedModel":
        """The model that would answer this client now. A `ServedModel` is its own."""
        model: ServedModel = client if isinstance(client, cls) else client._pin_model()
        return model

    @property
    def name(self) -> str:
        return self.spec.name

    @cached_property
    def record(self) -> VersionRecord:
        """What its export recorded: its weights, tokenizer and labels."""
        return read_record(self.spec.parameters, self.model_version)

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """Its checkpoint's `config.json`, if it records one, with the class that was exported."""
        exported = {"architectures": [self.record.architecture]} if self.record.architecture else {}
        return {**self.record.config, **exported}

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """Its inputs, by your names for them."""
        return _by_our_names(self.spec.inputs, self.input_names)

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """Its outputs, by your names for them."""
        return _by_our_names(self.spec.outputs, self.output_names)


def _by_our_names(
    tensors: tuple[TensorSpec, ...], names: Mapping[str, str]
) -> dict[str, TensorSpec]:
    ours = {theirs: name for name, theirs in names.items()}
    return {ours.get(tensor.name, tensor.name): tensor for tensor in tensors}


def read_record(parameters: Mapping[str, str], version: str | int) -> VersionRecord:
    """A version's own record, or else what the config says of the model as a whole."""
    if text := parameters.get(key := f"{VERSION_PARAMETER_PREFIX}{version}"):
        return VersionRecord.from_json(text, f"the parameter {key} of the model's config")
    number = parameters.get(FORMAT_PARAMETER, "")
    return VersionRecord(
        format=int(number) if number.isdecimal() else None,
        task=parameters.get(TASK_PARAMETER),
        checkpoint=parameters.get(CHECKPOINT_PARAMETER),
    )


def label_names(config: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The names in a checkpoint's config, by id, if it has more than `LABEL_0`."""
    by_id = {int(number): str(name) for number, name in (config.get("id2label") or {}).items()}
    if all(name == f"LABEL_{number}" for number, name in by_id.items()):
        return None
    return tuple(by_id.get(number, f"LABEL_{number}") for number in range(max(by_id) + 1))
