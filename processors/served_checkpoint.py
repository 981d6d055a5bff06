"""The labels, tokenizer and image settings of a served version."""

import copy
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from fastnn_client import InputError, ServedModel
from fastnn_client._protocol.served_model import (
    TOKENIZER_PARAMETER_PREFIX,
    VersionRecord,
    label_names,
)
from fastnn_client.processors.checkpoints import (
    IMAGE_AND_AUDIO_SETTINGS,
    all_settings,
    copy_without_weights,
    fetch_without_weights,
    read_settings,
)
from fastnn_client.processors.packed_tokenizer import unpack

if TYPE_CHECKING:
    from fastnn_client.processors.base import Processor

ProcessorT = TypeVar("ProcessorT", bound="Processor[Any]")

logger = logging.getLogger(__name__)

# It starts with a space, so that `add_prefix_space`, which tagging sets, makes no difference.
_PROBE = " The naïve Café's 1,234 UNBELIEVABLY  odd résumés:\n東京, Привет 🙂"
_fingerprints: "WeakKeyDictionary[Any, tuple[int, str]]" = WeakKeyDictionary()


def load_for_model(
    cls: type[ProcessorT],
    model: ServedModel,
    checkpoint: str | os.PathLike[str] | None,
    options: Mapping[str, Any],
) -> ProcessorT:
    """Call `from_pretrained` on the files of a version, which must record some or be given some.

    Args:
        cls: The processor's class.
        model: The version.
        checkpoint: Where the tokenizer or the image settings come from, in place of the version's
            own. The labels and other settings that the server holds still apply.
        options: As for `from_pretrained`.
    """
    record = model.record
    if not record.settings:
        return cls.from_pretrained(checkpoint or record.checkpoint or "", **options)
    trusted = bool(options.get("trust_remote_code"))
    if checkpoint:
        source = fetch_without_weights(checkpoint, None, trusted)
        return _load_with(cls, source, _settings_beside(source, record), options, checkpoint)
    is_complete = record.tokenizer or record.settings.keys() & IMAGE_AND_AUDIO_SETTINGS
    if is_complete and (own := record.find_files()):
        return cls.from_pretrained(own, **options)
    if packed := model.spec.parameters.get(f"{TOKENIZER_PARAMETER_PREFIX}{record.tokenizer_files}"):
        with tempfile.TemporaryDirectory() as folder:
            unpack(packed, Path(folder))
            # An export packs only what needs no code, so the server gets none run.
            untrusting = {**options, "trust_remote_code": False} if trusted else options
            made = _load_with(cls, Path(folder), record.settings, untrusting, model.name)
        made.options_given = dict(options)
        return made
    try:
        # The server names this folder, so it is read only for a tokenizer that the server knows.
        origin = Path(record.checkpoint) if record.checkpoint and record.tokenizer else None
        if origin and record.checkpoint and record.revision:
            origin = fetch_without_weights(record.checkpoint, record.revision, trusted)
        name = record.checkpoint or model.name
        processor = _load_with(cls, origin, record.settings, options, name)
        if _is_another(getattr(processor, "tokenizer", None), record):
            raise InputError(f"{record.checkpoint} now holds another tokenizer")
    except InputError as error:
        if record.tokenizer:
            cause = (
                f"keeps its tokenizer in {record.folder or 'a folder'}, which cannot be read here"
            )
        elif not is_complete:
            cause = "records no checkpoint with a tokenizer or image settings"
        else:
            raise
        raise InputError(
            f"model {model.name!r} {cause} ({error}). Name a checkpoint with --checkpoint "
            "(checkpoint= in Python); the labels still come from the server"
        ) from error
    return processor


def _load_with(
    cls: type[ProcessorT],
    source: Path | None,
    settings: Mapping[str, Any],
    options: Mapping[str, Any],
    name: str | os.PathLike[str],
) -> ProcessorT:
    """Load from the files of `source`, with the server's settings in place of its own."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if source is not None:
            copy_without_weights(source, folder)
        if settings.keys() & IMAGE_AND_AUDIO_SETTINGS:  # one of the two would hide the other
            for file in IMAGE_AND_AUDIO_SETTINGS:
                (folder / file).unlink(missing_ok=True)
        (folder / "modules.json").unlink(missing_ok=True)
        for file, value in settings.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(json.dumps(value), encoding="utf-8")
        try:
            return cls.from_pretrained(folder, **options)
        except InputError as error:
            raise InputError(str(error).replace(temporary, os.fspath(name))) from error


def _settings_beside(given: Path, record: VersionRecord) -> dict[str, Any]:
    """The server's settings, less what a checkpoint that the user names is there to supply."""
    settings, theirs = dict(record.settings), all_settings(given)
    if theirs.keys() & IMAGE_AND_AUDIO_SETTINGS:
        settings = {k: v for k, v in settings.items() if k not in IMAGE_AND_AUDIO_SETTINGS}
    if not record.tokenizer and "modules.json" in theirs:  # the export knew no checkpoint
        settings = theirs | settings
    names, served = label_names(theirs.get("config.json", {})), record.labels
    if names and served and names != served:
        logger.warning("the checkpoint has other labels than the server, whose own are used")
    elif names and not served and len(names) == len(record.config.get("id2label") or range(2)):
        settings["config.json"] = {**record.config, "id2label": dict(enumerate(names))}
    return settings


def served_config(record: VersionRecord) -> Any:
    """The transformers config of a version, or `None` if it cannot be had."""
    values = dict(record.config)
    if not values and record.checkpoint:
        with suppress(InputError):
            values = read_settings(record.checkpoint, "config.json")
    if not values:
        return None
    from transformers import CONFIG_MAPPING, PretrainedConfig

    if labels := values.get("id2label"):
        values["label2id"] = {name: int(number) for number, name in labels.items()}
    try:
        return CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))
    except Exception:  # its class needs remote code or timm, or is of another transformers
        return PretrainedConfig.from_dict(values)


def require_tokenizer(model: ServedModel, tokenizer: Any) -> None:
    """Refuse a tokenizer that the version was not exported with."""
    if _is_another(tokenizer, model.record):
        raise InputError(
            f"the tokenizer is not the one that version {model.model_version} of model "
            f"{model.name!r} was exported with, so every result would be wrong. For its own, "
            "leave --checkpoint out, or use from_client(client)"
        )


def other_image_settings(model: ServedModel, image_processor: Any) -> list[str]:
    """The settings in which an image processor differs from the one of the export."""
    recorded = model.record.settings.get(IMAGE_AND_AUDIO_SETTINGS[0])
    if not isinstance(recorded, dict) or not hasattr(image_processor, "to_json_string"):
        return []
    given = json.loads(image_processor.to_json_string())
    # A size may be written in several ways, and transformers renames its classes.
    return [
        name
        for name, value in recorded.items()
        if not isinstance(value, str)
        and type(given.get(name)) is type(value)
        and given.get(name) != value
    ]


def _is_another(tokenizer: Any, record: VersionRecord) -> bool:
    known = record.tokenizer and tokenizer is not None
    return bool(known) and tokenizer_fingerprint(tokenizer) != record.tokenizer


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """A hash of the vocabulary and of how one text is split. Saving it again changes neither."""
    size, fingerprint = _fingerprints.get(tokenizer, (0, ""))
    if size != len(tokenizer):
        ids = tokenizer.encode(_PROBE, verbose=False)
        state = json.dumps([ids, tokenizer.get_vocab()], sort_keys=True)
        fingerprint = hashlib.sha256(state.encode()).hexdigest()[:32]
        _fingerprints[tokenizer] = len(tokenizer), fingerprint
    return fingerprint
