"""A tokenizer's files as one text, which travels in a model's config.

The text comes from a server, and transformers opens any path that those files name. So only
settings that cannot name one are kept, when packing and again when unpacking.
"""

import base64
import json
import lzma
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastnn_client import InputError

_MOST_BYTES = 128 * 2**20
_ANY_BYTES = "surrogateescape"
_WHOLE = "tokenizer.json"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_BESIDE = (*_SETTINGS, "added_tokens.json", "chat_template.jinja")
_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
_IN_PARTS = ("vocab.txt", "vocab.json", "merges.txt", *_SENTENCEPIECE)
_HARMLESS = re.compile(
    r"\w+_(token|tokens|side|lang)|added_tokens_decoder|tokenizer_class|backend|chat_template"
    r"|model_input_names|model_max_length|max_len|pad_token_type_id|errors|never_split"
)
_OPENED = re.compile("file|vocab|merges")  # `open` takes True as a file descriptor


def tokenizer_files(folder: Path) -> bytes:
    """The files that a checkpoint's tokenizer needs, as one JSON object."""
    names = (*_BESIDE, *([_WHOLE] if (folder / _WHOLE).is_file() else _IN_PARTS))
    files = {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
    texts = {name: _cleaned(name, files[name]).decode(errors=_ANY_BYTES) for name in files}
    return json.dumps(texts, ensure_ascii=False).encode(errors=_ANY_BYTES)


def pack(files: bytes) -> str:
    return base64.b64encode(lzma.compress(files)).decode()


def unpack(packed: str, folder: Path) -> None:
    """Write the files into `folder`."""
    try:
        reader = lzma.LZMADecompressor(memlimit=_MOST_BYTES)
        files = reader.decompress(base64.b64decode(packed), _MOST_BYTES)
        for name, content in json.loads(files.decode(errors=_ANY_BYTES)).items():
            if name not in (_WHOLE, *_BESIDE, *_IN_PARTS):
                raise ValueError(f"it has a file {name!r:.60}")
            (folder / name).write_bytes(_cleaned(name, content.encode(errors=_ANY_BYTES)))
    except OSError:
        raise
    except Exception as error:  # tokenizers raises the base class
        raise InputError(
            f"the tokenizer in the model's config is damaged ({error}): export the model again"
        ) from None


def _cleaned(name: str, content: bytes) -> bytes:
    if name == _WHOLE:  # this parser takes no path for a vocabulary, and drops unknown keys
        from tokenizers import Tokenizer

        return str(Tokenizer.from_str(content.decode()).to_str()).encode()
    if not name.endswith(".json"):
        return content
    values: Mapping[str, Any] = json.loads(content)
    kept = {k: v for k, v in values.items() if name not in _SETTINGS or _is_harmless(k, v)}
    return json.dumps(kept, separators=(",", ":")).encode()


def _is_harmless(name: str, value: Any) -> bool:
    is_flag = isinstance(value, bool | None) and not _OPENED.search(name)
    return is_flag or bool(_HARMLESS.fullmatch(name))
