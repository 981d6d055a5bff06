"""The labels, tokenizer and image settings of the version that a client talks to."""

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

from fastnn_client._errors import InputError
from fastnn_client._protocol.served_model import (
    Versioned,
    VersionRecord,
    served_record,
)
from fastnn_client.processors.checkpoints import (
    IMAGE_AND_AUDIO_SETTINGS,
    all_settings,
    copy_without_weights,
    fetch_without_weights,
    read_settings,
)

if TYPE_CHECKING:
    from fastnn_client.processors.base import Processor

ProcessorT = TypeVar("ProcessorT", bound="Processor[Any]")

logger = logging.getLogger(__name__)

# It starts with a space, so that `add_prefix_space`, which tagging sets, makes no difference.
_PROBE = " The naïve Café's 1,234 UNBELIEVABLY  odd résumés:\n東京, Привет 🙂"
_fingerprints: "WeakKeyDictionary[Any, tuple[int, str]]" = WeakKeyDictionary()
_warnings: "WeakKeyDictionary[Versioned, set[str]]" = WeakKeyDictionary()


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
        return cls.from_pretrained(checkpoint or _recorded_checkpoint(client, cls), **options)
    trusted = bool(options.get("trust_remote_code"))
    if checkpoint:
        source = fetch_without_weights(checkpoint, None, trusted)
        return _load_with(cls, source, _settings_beside(source, client), options, checkpoint)
    is_complete = record.tokenizer or record.settings.keys() & IMAGE_AND_AUDIO_SETTINGS
    if is_complete and (own := record.find_files()):
        return cls.from_pretrained(own, **options)
    try:
        origin = Path(record.checkpoint) if record.checkpoint else None
        if record.checkpoint and record.revision and record.tokenizer:
            origin = fetch_without_weights(record.checkpoint, record.revision, trusted)
        processor = _load_with(cls, origin, record.settings, options, record.checkpoint or name)
        tokenizer = getattr(processor, "tokenizer", None)
        if tokenizer is not None and not record.revision and _is_another(tokenizer, record):
            raise InputError(f"{record.checkpoint} now holds another tokenizer")
    except InputError as error:
        if record.tokenizer:
            cause = f"keeps its tokenizer in {record.folder}, which cannot be read here"
        elif not is_complete:
            cause = "records no checkpoint with a tokenizer or image settings"
        else:
            raise
        raise InputError(
            f"model {name!r} {cause} ({error}). Name a checkpoint with --checkpoint (checkpoint= "
            "in Python); the labels still come from the server"
        ) from error
    return processor


def _recorded_checkpoint(client: Versioned, cls: type) -> str:
    record, name = served_record(client), client.spec.name
    if not record.checkpoint:
        raise InputError(
            f"the config of model {name!r} records no checkpoint: name the Hub id or the folder "
            f"with --checkpoint, or use {cls.__name__}.from_pretrained(checkpoint)"
        )
    if record.format:
        _warn_once(
            client,
            f"this version of model {name!r} keeps no labels or tokenizer of its own, so they are "
            f"read from {record.checkpoint} as it is today. If that has changed since the export, "
            "the results are wrong: export it again",
        )
    return record.checkpoint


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


def _settings_beside(given: Path, client: Versioned) -> dict[str, Any]:
    """The server's settings, less what a checkpoint that the user names is there to supply."""
    record, theirs = served_record(client), all_settings(given)
    settings = dict(record.settings)
    if theirs.keys() & IMAGE_AND_AUDIO_SETTINGS:
        settings = {k: v for k, v in settings.items() if k not in IMAGE_AND_AUDIO_SETTINGS}
    if not record.tokenizer and "modules.json" in theirs:  # the export knew no checkpoint
        settings = theirs | settings
    names, served = _label_names(theirs.get("config.json", {})), _label_names(record.config)
    if names and served and names != served:
        _warn_once(client, "the checkpoint has other labels than the server, whose own are used")
    elif names and not served and len(names) == len(record.config.get("id2label") or range(2)):
        settings["config.json"] = {**record.config, "id2label": dict(enumerate(names))}
    return settings


def served_config(client: Versioned) -> Any:
    """The transformers config of the client's version, or `None` if it cannot be had."""
    record = served_record(client)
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
            client,
            f"the tokenizer is not the one that model {client.spec.name!r} was exported with, "
            f"that of {record.checkpoint or record.folder}, so the results are likely wrong",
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
            client,
            f"the image processor differs in {', '.join(names)} from the one that model "
            f"{client.spec.name!r} was exported with, so the results may be wrong",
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


def _warn_once(client: Versioned, message: str) -> None:
    if message not in (given := _warnings.setdefault(client, set())):
        given.add(message)
        logger.warning("%s", message)
