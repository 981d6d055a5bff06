"""Reading a checkpoint's tokenizer and settings, without its weights."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastnn_client import InputError

_NO_LIMIT = 1_000_000  # a tokenizer that states no limit reports a huge one

IMAGE_AND_AUDIO_SETTINGS = ("preprocessor_config.json", "processor_config.json")
_SENTENCE_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
# By pattern, as the folder of a training run also holds data, logs and the optimizer's state.
WITHOUT_WEIGHTS = (
    *("*config*.json", "*settings*.json", "modules.json", "[0-9]*_*/config.json", "label*.json"),
    *("tokenizer*", "*vocab*", "*tokens*.json", "merges.txt", "normalizer.json", "tekken.json"),
    *("*.model", "*.spm", "*.tiktoken", "bpe.codes", "chat_template.*", "label*.txt"),
)


def load_text_checkpoint(
    checkpoint: str | os.PathLike[str], trust_remote_code: bool
) -> tuple[Any, Any]:
    """The checkpoint's tokenizer and config. The tokenizer learns the model's limit and filler."""
    from transformers import AutoConfig, AutoTokenizer

    name = os.fspath(checkpoint)
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, KeyError) as error:
        reason = " ".join(str(error).split())
        if "TokenizersBackend" in reason:
            reason = "transformers 5 saved it in a form that 4 cannot read: upgrade transformers"
        raise InputError(f"cannot load a tokenizer and a config from {name!r}: {reason}") from error
    # For a folder without tokenizer files, transformers makes one that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name!r} holds no tokenizer: add it with tokenizer.save_pretrained")
    if positions := position_limit(config):
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
    if tokenizer.pad_token_id is None and getattr(config, "pad_token_id", None) is not None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(config.pad_token_id)
    return tokenizer, config


def position_limit(config: Any) -> int | None:
    """The most tokens for which the model has positions, if its config says."""
    positions: int = getattr(config, "max_position_embeddings", None) or -1
    # RoBERTa and its kin reserve two positions: 514 of them hold 512 tokens.
    return positions - 2 * (positions % 16 == 2) if positions > 0 else None


def token_limit(tokenizer: Any) -> int | None:
    """The most tokens that the tokenizer's model takes, if it says."""
    limit = int(tokenizer.model_max_length)
    return limit if limit < _NO_LIMIT else None


def read_settings(checkpoint: str | os.PathLike[str], file_name: str) -> Any:
    """A JSON file of the checkpoint, or None if it has no such file."""
    from transformers.utils.hub import cached_file

    name = os.fspath(checkpoint)
    try:
        path = cached_file(name, file_name, _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(path).read_bytes()) if path else None
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"cannot read {file_name} of {name!r}: {reason}") from error


def fetch_without_weights(
    checkpoint: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
) -> Path:
    """A folder with the checkpoint's settings and tokenizer. That of a Hub id is in its cache."""
    if Path(checkpoint).expanduser().is_dir():
        return Path(checkpoint).expanduser()
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer
    from transformers.utils.hub import cached_file

    name = os.fspath(checkpoint)
    try:
        folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        options = {"revision": folder.name, "_raise_exceptions_for_missing_entries": False}
        cached_file(name, "modules.json", **options)
        for file_name in _settings_names(folder):
            cached_file(name, file_name, **options)
    except Exception as error:  # the Hub's client raises those of its HTTP library too
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name!r} is not a folder, and could not be fetched from the Hub ({reason})"
        ) from error
    with suppress(Exception):  # it may have none, and a processor that needs one says so
        AutoTokenizer.from_pretrained(
            name, revision=folder.name, trust_remote_code=trust_remote_code
        )
    return folder


def copy_without_weights(source: Path, target: Path) -> None:
    """Copy what a processor reads from a checkpoint's folder. An absent one has nothing."""
    files = {file for pattern in WITHOUT_WEIGHTS for file in source.glob(pattern)}
    files = {file for file in files if file.is_file()}
    files |= {source / name for name in _settings_names(source) if (source / name).is_file()}
    if any(b'"auto_map"' in file.read_bytes() for file in files if file.match("*config.json")):
        files.update(source.glob("*.py"))
    for file in files:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def all_settings(folder: Path) -> dict[str, Any]:
    """The small JSON files of a checkpoint's folder, by name: all but the tokenizer's."""
    names = (name for name in _settings_names(folder) if (folder / name).is_file())
    return {name: read_settings(folder, name) for name in names}


def _settings_names(folder: Path) -> list[str]:
    names = ["config.json", *IMAGE_AND_AUDIO_SETTINGS]
    if (folder / "modules.json").is_file():
        modules = read_settings(folder, "modules.json")
        paths = [str(module.get("path")) for module in modules if isinstance(module, dict)]
        names += ["modules.json", *_SENTENCE_SETTINGS]
        names += [f"{path}/config.json" for path in paths if re.fullmatch(r"\w[\w.-]*", path)]
    return names
