"""The labels, tokenizer and image settings of the version that a client talks to."""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from fastnn_client._values.errors import InputError
from fastnn_client._values.version_record import (
    CHECKPOINT_FOLDER,
    RECORD_FILE,
    Versioned,
    VersionRecord,
    served_record,
)
from fastnn_client.processors._shared.checkpoints import (
    IMAGE_AND_AUDIO_SETTINGS,
    copy_without_weights,
    fetch_without_weights,
)

if TYPE_CHECKING:
    from fastnn_client.processors._shared.base import Processor

ProcessorT = TypeVar("ProcessorT", bound="Processor[Any]")

logger = logging.getLogger(__name__)

# It starts with a space, so that `add_prefix_space`, which tagging sets, makes no difference.
_PROBE = " The naïve Café's 1,234 UNBELIEVABLY  odd résumés:\n東京, Привет 🙂"
_fingerprints: "WeakKeyDictionary[Any, tuple[int, str]]" = WeakKeyDictionary()


def load_for_client(
    cls: type[ProcessorT],
    client: Versioned,
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Any,
) -> ProcessorT:
    """Build a processor for the client's version. The caller fits it with `for_model`.

    Args:
        cls: The processor's class.
        client: A client of the model.
        checkpoint: Where the tokenizer or the image settings come from, in place of the version's
            own. The labels and other settings that the server holds still apply.
        **options: As for `from_pretrained`.
    """
    record, name = served_record(client), client.spec.name
    if record.task and cls.task and record.task != cls.task:
        raise InputError(f"model {name!r} is for {record.task}, {cls.__name__} for {cls.task}")
    if not record.settings:
        return cls.from_pretrained(checkpoint or _recorded_checkpoint(record, name, cls), **options)
    if checkpoint:
        return _load_with(cls, record, fetch_without_weights(checkpoint), options, is_given=True)
    if own := _own_folder(record):
        return cls.from_pretrained(own, **options)
    try:
        if record.checkpoint and record.revision and record.tokenizer:
            source = fetch_without_weights(record.checkpoint, record.revision)
        else:
            source = Path(record.checkpoint) if record.checkpoint else None
        processor = _load_with(cls, record, source, options, is_given=False)
        tokenizer = getattr(processor, "tokenizer", None)
        if tokenizer is not None and _is_another(tokenizer, record):
            raise InputError(f"{record.checkpoint} now holds another tokenizer")
    except InputError as error:
        if not record.tokenizer:
            raise
        raise InputError(
            f"the tokenizer of model {name!r} lies in {record.folder}/{CHECKPOINT_FOLDER}, which "
            f"cannot be read here, and its checkpoint {record.checkpoint} does not serve instead "
            f"({error}). Name a copy with --checkpoint (checkpoint= in Python); the labels still "
            "come from the server"
        ) from error
    return processor


def _recorded_checkpoint(record: VersionRecord, name: str, cls: type) -> str:
    if not record.checkpoint:
        raise InputError(
            f"the config of model {name!r} records no checkpoint: name the Hub id or the folder "
            f"with --checkpoint, or use {cls.__name__}.from_pretrained(checkpoint)"
        )
    if record.format:
        _warn_once(
            f"this version of model {name!r} keeps no labels or tokenizer of its own, so they are "
            f"read from {record.checkpoint} as it is today. If that has changed since the export, "
            "the results are wrong: export it again"
        )
    return record.checkpoint


def _own_folder(record: VersionRecord) -> Path | None:
    """The same path may hold another export by now, or on another machine."""
    if not record.folder:
        return None
    try:
        found = VersionRecord.from_json(Path(record.folder, RECORD_FILE).read_bytes(), RECORD_FILE)
    except (OSError, InputError):
        return None
    own = Path(record.folder, CHECKPOINT_FOLDER)
    is_whole = all((own / name).is_file() for name in record.settings)
    return own if is_whole and found == replace(record, folder=None) else None


def _load_with(
    cls: type[ProcessorT],
    record: VersionRecord,
    source: Path | None,
    options: Mapping[str, Any],
    *,
    is_given: bool,
) -> ProcessorT:
    """Load from the files of `source`, with the server's settings in place of its own."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, settings = Path(temporary), dict(record.settings)
        if source is not None:
            copy_without_weights(source, folder)
        if is_given:
            settings["config.json"] = {**record.config, **_label_names_to_take(record, folder)}
            if any((folder / name).is_file() for name in IMAGE_AND_AUDIO_SETTINGS):
                settings = {k: v for k, v in settings.items() if k not in IMAGE_AND_AUDIO_SETTINGS}
        else:
            for name in IMAGE_AND_AUDIO_SETTINGS:
                (folder / name).unlink(missing_ok=True)
        (folder / "modules.json").unlink(missing_ok=True)
        for name, value in settings.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(value), encoding="utf-8")
        try:
            return cls.from_pretrained(folder, **options)
        except InputError as error:
            raise InputError(str(error).replace(temporary, str(source or "the export"))) from error


def _label_names_to_take(record: VersionRecord, folder: Path) -> dict[str, Any]:
    """A checkpoint that the user names may give names to labels that the model only numbers."""
    try:
        theirs = _label_names(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, AttributeError):
        return {}
    ours = _label_names(record.config)
    if theirs and not ours and len(theirs) == len(record.config.get("id2label") or range(2)):
        return {"id2label": dict(enumerate(theirs)), "label2id": None}
    if theirs and ours and theirs != ours:
        _warn_once("the checkpoint has other labels than the served model, whose own are used")
    return {}


def served_labels(client: Versioned) -> list[str] | None:
    """The names of the labels of the client's version, by id, if it has more than `LABEL_0`."""
    return _label_names(served_record(client).config)


def _label_names(config: Mapping[str, Any]) -> list[str] | None:
    by_id = {int(number): str(name) for number, name in (config.get("id2label") or {}).items()}
    if all(name == f"LABEL_{number}" for number, name in by_id.items()):
        return None
    return [by_id.get(number, f"LABEL_{number}") for number in range(max(by_id) + 1)]


def check_tokenizer(client: Versioned, tokenizer: Any) -> None:
    """Warn if the client's version was exported with another tokenizer."""
    if _is_another(tokenizer, record := served_record(client)):
        _warn_once(
            f"the tokenizer is not the one that model {client.spec.name!r} was exported with, "
            f"that of {record.checkpoint}, so the results are likely wrong",
            tokenizer_fingerprint(tokenizer),
        )


def check_image_processor(client: Versioned, image_processor: Any) -> None:
    """Warn if the client's version was exported with other image settings."""
    recorded = served_record(client).settings.get(IMAGE_AND_AUDIO_SETTINGS[0])
    if not isinstance(recorded, dict) or not hasattr(image_processor, "to_json_string"):
        return
    given = json.loads(image_processor.to_json_string())
    # A size may be written in several ways, and transformers renames its classes.
    names = [
        name
        for name, value in recorded.items()
        if not isinstance(value, str)
        and type(given.get(name)) is type(value)
        and given.get(name) != value
    ]
    if names:
        _warn_once(
            f"the image processor differs in {', '.join(names)} from the one that model "
            f"{client.spec.name!r} was exported with, so the results may be wrong"
        )


def _is_another(tokenizer: Any, record: VersionRecord) -> bool:
    return bool(record.tokenizer) and tokenizer_fingerprint(tokenizer) != record.tokenizer


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """A hash of the vocabulary and of how one text is split. Saving it again changes neither."""
    size, fingerprint = _fingerprints.get(tokenizer, (0, ""))
    if size != len(tokenizer):
        ids = tokenizer.encode(_PROBE, verbose=False)
        state = json.dumps([ids, tokenizer.get_vocab()], sort_keys=True)
        fingerprint = hashlib.sha256(state.encode()).hexdigest()[:32]
        _fingerprints[tokenizer] = len(tokenizer), fingerprint
    return fingerprint


@lru_cache(maxsize=64)
def _warn_once(message: str, about: str = "") -> None:
    logger.warning("%s", message)
