"""Reading a checkpoint's tokenizer and settings, without its weights."""

import json
import os
from pathlib import Path
from typing import Any

from fastnn_client._values.errors import InputError

_NO_LIMIT = 1_000_000  # a tokenizer that states no limit reports a huge one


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
        raise InputError(f"cannot load a tokenizer and a config from {name!r}: {reason}") from error
    # For a folder without tokenizer files, transformers makes one that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name!r} holds no tokenizer: add it with tokenizer.save_pretrained")
    positions = getattr(config, "max_position_embeddings", None) or -1
    if positions > 0:
        # RoBERTa and its kin reserve two positions: 514 of them hold 512 tokens.
        reserved = 2 if positions % 16 == 2 else 0
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions - reserved)
    if tokenizer.pad_token_id is None and getattr(config, "pad_token_id", None) is not None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(config.pad_token_id)
    return tokenizer, config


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
