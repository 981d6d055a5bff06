"""The one way from a served model, and the user's options, to a processor for that model."""

from __future__ import annotations

import asyncio
import copy
import inspect
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from fastnn_client import InputError, ServedModel
from fastnn_client._protocol.served_model import VersionRecord
from fastnn_client.processors.checkpoints import read_settings
from fastnn_client.processors.heads import CheckpointFacts, Head
from fastnn_client.processors.outputs import output_name
from fastnn_client.processors.served_checkpoint import load_for_model

if TYPE_CHECKING:
    from fastnn_client.processors.base import Processor

ProcessorT = TypeVar("ProcessorT", bound="Processor[Any]")

_SAME_OUTPUTS = 5e-3  # of their size. A GPU's rounding stays below it
_SECONDS_TO_SAVE = 1


@dataclass
class Origin:
    """What `from_client` built a processor from.

    Attributes:
        record: That of the version.
        checkpoint: The one that the user named, if any.
        successor: The processor that was last built for another version, which takes a while.
    """

    record: VersionRecord
    checkpoint: str | os.PathLike[str] | None
    successor: Processor[Any] | None = None


def build_processor(
    kind: type[ProcessorT],
    client: Any,
    checkpoint: str | os.PathLike[str] | None,
    options: Mapping[str, Any],
) -> ProcessorT:
    """As `Processor.from_client`."""
    model = ServedModel.of(client)
    record, wanted = model.record, kind.head.name or kind.task
    if kind._reads_checkpoints and record.task and wanted not in (None, record.task):
        raise InputError(
            f"model {model.name!r} is for {record.task}, {kind.__name__} for {kind.task}"
        )
    if record.options and kind._reads_checkpoints:
        return _for_raw_text(kind, model, options)
    if not (kind._reads_checkpoints and (checkpoint or knows_checkpoint(model))):
        return _construct(kind, model, options).for_model(model)
    if record.format == 1 and not checkpoint:
        _require_unchanged(kind.head, client, model, bool(options.get("trust_remote_code")))
    made = load_for_model(kind, model, checkpoint, options)
    made._origin = Origin(record, checkpoint)
    return made.for_model(model)


def knows_checkpoint(model: ServedModel) -> bool:
    """Whether the version records where its tokenizer and labels come from."""
    return bool(model.record.checkpoint or model.record.settings or model.record.options)


def checkpoint_used(processor: Processor[Any], model: ServedModel) -> str:
    """The one that the user named for the tokenizer, or else the one that the version records."""
    origin, tokenizer = processor._origin, getattr(processor, "tokenizer", None)
    named = origin.checkpoint if origin else getattr(tokenizer, "name_or_path", None)
    return os.fspath(named or model.record.checkpoint or "")


def is_current(processor: Processor[Any], model: ServedModel) -> bool:
    """Whether the processor serves this version without being built anew."""
    origin = processor._origin
    return not (origin and knows_checkpoint(model)) or _serves(origin, model.record)


def fit_processor(processor: ProcessorT, client: Any, model: ServedModel) -> ProcessorT:
    """The processor for a run on `model`. One that was built for another version is built anew."""
    origin = processor._origin
    if origin and not is_current(processor, model):
        known = origin.successor
        if not (known and known._origin and _serves(known._origin, model.record)):
            origin.successor = _rebuilt(processor, client, model, origin.checkpoint)
        assert isinstance(origin.successor, type(processor))
        processor = origin.successor
    return processor.for_model(model)


def processor_for_other(processor: ProcessorT, client: Any, model: ServedModel) -> ProcessorT:
    """The processor for the model to compare against: its own files, with the user's options."""
    if not processor._reads_checkpoints:
        return processor
    if knows_checkpoint(model):
        return _rebuilt(processor, client, model, None)
    borrowed = copy.copy(processor)
    borrowed.notes += (
        f"Model {model.name} records no checkpoint, so it got this one's tokenizer and labels.",
    )
    return borrowed


def decoder_for(processor: ProcessorT, outputs: Mapping[str, Any]) -> ProcessorT:
    """The processor with the labels of the version that gave these outputs."""
    model: ServedModel | None = getattr(outputs, "_model", None)
    fitted_to, origin = processor.served_model, processor._origin
    if model is None or model is fitted_to:
        return processor
    record = model.record
    if origin and _serves(origin, record):
        return processor
    if origin and _input_settings(origin.record) != _input_settings(record):
        raise InputError(
            f"version {model.model_version} of model {model.name!r} answered, and the batch was "
            "made for one with another tokenizer or other settings: build the processor again "
            "with from_client, or give the client a model_version"
        )
    if not (record.settings or record.options):
        return processor
    decoder = fit_processor(processor, model, model)
    decoder.padding_side = processor.padding_side  # as the batch was padded
    return decoder


def _serves(origin: Origin, record: VersionRecord) -> bool:
    """Whether a processor built for that record would be the same."""
    if (ours := origin.record) is record:
        return True
    if ours.settings:
        files = ((own.tokenizer, own.tokenizer_files, own.settings) for own in (ours, record))
        return next(files) == next(files)
    return ours == record


def _input_settings(record: VersionRecord) -> tuple[Any, ...]:
    files = {name: value for name, value in record.settings.items() if name != "config.json"}
    return record.tokenizer or record.checkpoint, files, record.config.get("pad_token_id")


def _rebuilt(
    processor: ProcessorT,
    client: Any,
    model: ServedModel,
    checkpoint: str | os.PathLike[str] | None,
) -> ProcessorT:
    options = dict(processor.options_given)
    if model.record.labels:
        options.pop("labels", None)  # they name the first model's ids
    if checkpoint:
        options["checkpoint"] = checkpoint
    # Only a client can check a format 1 export.
    made = type(processor).from_client(client if model.record.format == 1 else model, **options)
    for limit in vars(processor).keys() & {"batch_rows", "batch_tokens"}:
        setattr(made, limit, getattr(processor, limit))
    return made


def _for_raw_text(
    kind: type[ProcessorT], model: ServedModel, options: Mapping[str, Any]
) -> ProcessorT:
    """The server tokenizes, so no checkpoint is read."""
    taken = inspect.signature(kind.__init__).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in taken.values())
    saved = {name: own for name, own in model.record.options.items() if takes_any or name in taken}
    made = _construct(kind, model, {**saved, **options})
    made.options_given, made._origin = dict(options), Origin(model.record, None)
    return made.for_model(model)


def _construct(
    kind: type[ProcessorT], model: ServedModel, options: Mapping[str, Any]
) -> ProcessorT:
    options = {name: value for name, value in options.items() if name != "trust_remote_code"}
    try:
        inspect.signature(kind.__init__).bind(None, **options)
    except TypeError as error:
        if not kind._reads_checkpoints:
            raise InputError(f"{kind.__name__} {_lacking(error)}") from None
        raise InputError(
            f"model {model.name!r} records no checkpoint: name the Hub id or the folder with its "
            f"tokenizer and labels with --checkpoint (checkpoint= in Python). Without one, "
            f"{kind.__name__} {_lacking(error)}"
        ) from None
    return kind(**options)


def _lacking(error: TypeError) -> str:
    if str(error).startswith("missing"):
        return f"is {error}: give it with --option NAME=VALUE"
    return str(error)


def _require_unchanged(head: Head, client: Any, model: ServedModel, trusted: bool) -> None:
    """A format 1 export keeps only its checkpoint's name, so the two are run side by side."""
    checkpoint = model.record.checkpoint or ""
    if change := _edited_later(Path(checkpoint)) or _other_outputs(head, client, model, trusted):
        raise InputError(
            f"version {model.model_version} of model {model.name!r} keeps no labels or tokenizer "
            f"of its own, and those in {checkpoint} may no longer be its own: {change}. Export it "
            "again, or name the right checkpoint with --checkpoint (checkpoint= in Python)"
        )


def _edited_later(folder: Path) -> str | None:
    """`save_pretrained` writes the config, with the labels, just before the weights."""
    weights = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    if not (weights and (config := folder / "config.json").is_file()):
        return None
    late = config.stat().st_mtime - max(file.stat().st_mtime for file in weights)
    return "its config.json was edited after it was saved" if late > _SECONDS_TO_SAVE else None


def _other_outputs(head: Head, client: Any, model: ServedModel, trusted: bool) -> str | None:
    import transformers

    checkpoint = model.record.checkpoint or ""
    if isinstance(client, ServedModel):
        return "only a client can check that"
    try:
        config = read_settings(checkpoint, "config.json")
        name = config["architectures"][0]
        loader, options = head.loader(CheckpointFacts(name, config, lambda file: False))
        with torch.random.fork_rng(devices=[]):  # the caller may be training
            local = getattr(transformers, loader or name).from_pretrained(
                checkpoint, dtype=torch.float32, trust_remote_code=trusted, **options
            )
        batch, _ = head.dummy_inputs(local, checkpoint)
        with torch.inference_mode():
            expected = local(**batch)
    except Exception as error:  # each architecture and file format raises its own
        return f"its weights cannot be run to check that ({str(error).partition(chr(10))[0]})"
    if inspect.iscoroutine(served := client.request(batch)):
        with ThreadPoolExecutor(1) as thread:  # the caller's own loop may be running
            served = thread.submit(asyncio.run, served).result()
    name = next(iter(expected))
    ours, theirs = expected[name], served.get(output_name(served, name, or_only=True) or "")
    same = theirs is not None and theirs.shape == ours.shape
    if same and (theirs.cpu() - ours).abs().max() <= _SAME_OUTPUTS * ours.abs().max():
        return None
    return "its weights give other outputs than the served model"
