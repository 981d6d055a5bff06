"""What a version's folder holds beside its model: labels, a tokenizer and a record."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastnn_client._protocol.served_model import CHECKPOINT_FOLDER, RECORD_FILE, VersionRecord
from fastnn_client.processors import checkpoints, packed_tokenizer
from fastnn_client.processors.served_checkpoint import tokenizer_fingerprint

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")


def keep_checkpoint(
    version: Path,
    record: VersionRecord,
    source: Path | None,
    config: Mapping[str, Any] | None,
    trust_remote_code: bool,
) -> tuple[VersionRecord, str | None]:
    """Copy `source` without its weights. Gives the completed record, and the packed tokenizer.

    `config` is that of a model in memory, which may have left its checkpoint's behind.
    """
    (folder := version / CHECKPOINT_FOLDER).mkdir()
    if source is not None:
        checkpoints.copy_without_weights(source, folder)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    settings = json.loads(json.dumps(checkpoints.all_settings(folder)), object_hook=_without_paths)
    settings["config.json"].pop("label2id", None)  # id2label says the same
    record = replace(record, settings=settings)
    # It may have no tokenizer, or one that needs its own code, and says so in many ways.
    with suppress(Exception), tempfile.TemporaryDirectory() as elsewhere:
        record = replace(record, tokenizer=_fingerprint(folder, trust_remote_code))
        files = packed_tokenizer.tokenizer_files(folder)
        packed_tokenizer.unpack(packed := packed_tokenizer.pack(files), Path(elsewhere))
        shutil.copy(folder / "config.json", elsewhere)
        if _fingerprint(Path(elsewhere), False) == record.tokenizer:
            return replace(record, tokenizer_files=hashlib.sha256(files).hexdigest()[:16]), packed
    return record, None


def _fingerprint(folder: Path, trust_remote_code: bool) -> str:
    return tokenizer_fingerprint(checkpoints.load_text_checkpoint(folder, trust_remote_code)[0])


def _without_paths(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not name.endswith("name_or_path")}


def keep_weights(version: Path, source: Path) -> None:
    """Make the version's copy of its checkpoint whole."""
    for pattern in (*_WEIGHTS, "*.index.json"):
        for file in (*source.glob(pattern), *source.glob(f"[0-9]*_*/{pattern}")):
            shutil.copyfile(file, version / CHECKPOINT_FOLDER / file.relative_to(source))


def save_record(version: Path, record: VersionRecord) -> VersionRecord:
    """Write the record into a version's folder, once the model's files are there."""
    digest = hashlib.sha256()
    inner = (file for pattern in _WEIGHTS for file in version.glob(f"*/**/{pattern}"))
    for path in sorted({*filter(Path.is_file, version.iterdir()), *inner}):
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    record = replace(record, weights=digest.hexdigest()[:32])
    (version / RECORD_FILE).write_text(record.to_json(), encoding="utf-8")
    return record
