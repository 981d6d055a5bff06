"""What reports and files of predictions record of a run's model and options, without secrets."""

import hashlib
import inspect
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from fastnn_client._predictions.fingerprints import digest_of
from fastnn_client._predictions.fingerprints_format_1 import digest_format_1
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client.processors.base import Processor
from fastnn_client.processors.served_checkpoint import tokenizer_fingerprint

FINGERPRINTS = "fingerprints"  # the key for their format, which release 0.2 did not write

_DIGEST = re.compile("[0-9a-f]{16}")
_NORMALIZERS = {"english": "_normalize_english", "basic": "_normalize_basic"}  # by their 0.2 names
_UNRECORDED = {"activation": None, "similarity": "cosine"}  # 0.2 knew only these
_HIDDEN = "(hidden)"
_DECIDE_NOTHING = ("trust_remote_code", "headers", "request_id")
_OUR_OWN = ("scored", "output", "keep", "input_names", "output_names")


def shown_options(processor: Processor[Any]) -> dict[str, Any]:
    """The processor's options for a report: those that are plain data, with texts hidden."""
    return {
        name: _with_texts(value, None if name in processor.shown_options else lambda _: _HIDDEN)
        for name, value in _options(processor).items()
        if _is_plain(value)
    }


class RunRecord:
    """All that decides a run's results, apart from its data. `more` is beside the processor's."""

    def __init__(self, model: ServedModel, processor: Processor[Any], **more: Any) -> None:
        more |= {"input_names": dict(model.input_names), "output_names": dict(model.output_names)}
        self._shown = (*processor.shown_options, *_OUR_OWN)
        self._options = _options(processor) | {name: own for name, own in more.items() if own}
        self._named = set(_parameters(processor))
        self._model = {
            "model": model.name,
            "version": model.model_version,
            "checkpoint": model.record.checkpoint,
            "revision": model.record.revision,
            "weights": model.record.weights,
            "task": task_name(processor),
        }

    def as_saved(self) -> dict[str, Any]:
        """For the first line of a file."""
        options = {name: self._saved(name, value) for name, value in self._options.items()}
        return {**self._model, "options": options, FINGERPRINTS: 2}

    def differences(self, saved: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """A saved record's value and ours, wherever they differ."""
        ours, theirs = self.as_saved()["options"], dict(saved.get("options") or {})
        if FINGERPRINTS not in saved:
            ours, theirs = self._as_in_format_1(ours, theirs, saved.get("checkpoint"))
        # Equal weights are one model, wherever its checkpoint lay.
        keys = self._model.keys() - ({"checkpoint", "revision"} if saved.get("weights") else set())
        pairs = {key: (saved.get(key), self._model[key]) for key in self._model if key in keys}
        pairs |= {f"option {key}": (theirs.get(key), ours.get(key)) for key in {**theirs, **ours}}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    def _saved(self, name: str, value: Any) -> Any:
        if not _is_plain(value):
            return digest_of(_object_content(value))
        return _with_texts(value, None if name in self._shown else _slow_digest)

    def _as_in_format_1(
        self, ours: dict[str, Any], theirs: dict[str, Any], checkpoint: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Release 0.2 kept texts in clear but for some, and no option that it could not find."""
        if theirs.get("tokenizer") == checkpoint:
            theirs.pop("tokenizer", None)
        if theirs.get("bleu_tokenizer") == "13a":  # then the default
            theirs["bleu_tokenizer"] = None
        theirs = {k: v for k, v in _UNRECORDED.items() if k in ours} | theirs
        for name, value in self._options.items():
            known = theirs.get(name)
            is_new = known is None and (name in self._named or isinstance(value, str))
            if not _is_plain(value) and _DIGEST.fullmatch(str(known)):
                ours[name] = self._saved(name, digest_format_1(_object_content(value)))
            elif name == "normalizer" and _DIGEST.fullmatch(str(known)):
                ours[name] = digest_format_1(_NORMALIZERS.get(value, "str"))
            elif is_new and name not in (*_OUR_OWN, *_UNRECORDED):
                ours.pop(name)
                theirs.pop(name, None)
            elif isinstance(value, Mapping) and isinstance(known, dict):
                kept = {k: v for k, v in value.items() if k in known or not isinstance(v, str)}
                ours[name] = self._saved(name, kept)
        return ours, {name: self._saved(name, value) for name, value in theirs.items()}


def task_name(processor: Processor[Any]) -> str | None:
    """A DataLoader's batches have none."""
    return None if str(processor.sent_as) == "batch" else processor.task or type(processor).__name__


def _parameters(processor: Processor[Any]) -> Iterator[str]:
    named = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    parameters = list(inspect.signature(type(processor).__init__).parameters.values())[1:]
    return (one.name for one in parameters if one.kind in named)


def _options(processor: Processor[Any]) -> dict[str, Any]:
    """The options as given, and over them the values in use, as a checkpoint sets many."""
    options = {k: v for k, v in processor.options_given.items() if k not in _DECIDE_NOTHING}
    for name in _parameters(processor):
        if name in vars(processor):
            value = vars(processor)[name]
            options[name] = getattr(value, "names", value)  # a model's labels
    return options


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return all(map(_is_plain, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, str | numbers.Real)


def _with_texts(value: Any, replaced: Callable[[str], str] | None) -> Any:
    """Plain data as JSON holds it, with each text replaced."""
    if isinstance(value, Mapping):
        return {str(key): _with_texts(item, replaced) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(item, replaced) for item in value]
    if isinstance(value, str):
        return replaced(value) if replaced else value
    return value.item() if hasattr(value, "item") else value


@lru_cache(maxsize=4096)
def _slow_digest(text: str) -> str:
    """Too slow to try a list of passwords against."""
    content = text.encode(errors="backslashreplace")
    return "hidden:" + hashlib.pbkdf2_hmac("sha256", content, b"fastnn", 20_000, 8).hex()


def _object_content(value: Any) -> Any:
    if hasattr(value, "backend_tokenizer"):
        return tokenizer_fingerprint(value)
    if hasattr(value, "to_dict"):
        return sorted(value.to_dict().items())
    if isinstance(value, Mapping | list | tuple | set | bytes | os.PathLike) or hasattr(
        value, "shape"
    ):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)
