"""Merges a LoRA adapter into its base model."""

import copy
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from fastnn_client._errors import InputError, require_extra
from fastnn_client._export.cache import announce
from fastnn_client._export.origin import (
    ADAPTER_FILE,
    Origin,
    find_origin,
    is_adapter,
    plain_name,
    require_known_class,
)
from fastnn_client._export.writers import without_load_report
from fastnn_client.processors.checkpoints import copy_without_weights

_LOADERS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_TOKENIZER_FILES = ("tokenizer*", "*vocab*", "*tokens*.json", "merges.txt", "*.model", "chat_*")


def as_origin(checkpoint: str | os.PathLike[str], scratch: Path, trusted: bool) -> Origin:
    """An adapter is first merged into `scratch`."""
    if is_adapter(checkpoint):
        adapter = Path(checkpoint).expanduser().resolve()
        save_merged(adapter, checkpoint := scratch / plain_name(adapter.name), trusted)
    return find_origin(checkpoint)


def merged(model: Any) -> torch.nn.Module:
    """A `PeftModel` as the plain model that it stands for. It is left as it was."""
    try:
        plain: torch.nn.Module = copy.deepcopy(model).merge_and_unload()
    except (AttributeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"this {model.active_peft_config.peft_type.value} adapter cannot be merged ({error}): "
            "wrap the model in a module of your own, and export that with example="
        ) from error
    return plain


def save_merged(adapter: Path, folder: Path, trust_remote_code: bool) -> None:
    """Write the checkpoint that an adapter's folder stands for."""
    require_extra("lora", "a LoRA adapter", "peft")
    announce(f"Merging {adapter} into its base model")
    settings, base = base_of(adapter)
    try:
        with without_load_report():
            model = _load(adapter, settings, base, trust_remote_code)
            copy_without_weights(base.files(trust_remote_code), folder)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{adapter} could not be merged into {base.checkpoint}: {str(error).strip():.400}. "
            "Load it in Python, and give the model to export_model"
        ) from error
    if (adapter / "tokenizer_config.json").is_file():  # none of the base's may mix with its own
        for file in {file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern)}:
            file.unlink()
    copy_without_weights(adapter, folder)
    for module in filter(Path.is_dir, adapter.glob("[0-9]*_*")):  # of sentence-transformers
        shutil.copytree(module, folder / module.name, dirs_exist_ok=True)
    (folder / ADAPTER_FILE).unlink()
    with without_load_report():
        model.save_pretrained(folder)


def base_of(adapter: Path) -> tuple[dict[str, Any], Origin]:
    """An adapter's settings, and the checkpoint that it was trained on."""
    try:
        settings = json.loads((adapter / ADAPTER_FILE).read_bytes())
        name = settings["base_model_name_or_path"] or ""
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{adapter / ADAPTER_FILE} is damaged: {error!r}") from None
    try:
        return settings, find_origin(name or "(none)", settings.get("revision"))
    except InputError as error:
        raise InputError(f"{error}: {adapter / ADAPTER_FILE} names it as the base model") from None


def _load(adapter: Path, settings: dict[str, Any], base: Origin, trusted: bool) -> Any:
    import peft
    import transformers

    require_known_class(base, trusted)
    named = (settings.get("auto_mapping") or {}).get("base_model_class") or "AutoModel"
    loader = getattr(transformers, _LOADERS.get(settings.get("task_type") or "", named), None)
    if loader is None:
        raise ValueError(f"it was trained on a {named}, which transformers does not have")
    trained = peft.load_peft_weights(str(adapter), device="cpu")
    options = {"revision": base.commit or "main", "trust_remote_code": trusted}
    # An adapter's folder has labels only if the model's config was saved there too.
    has_config = (adapter / "config.json").is_file()
    config = transformers.AutoConfig.from_pretrained(
        adapter if has_config else base.checkpoint, **options
    )
    for name, weights in trained.items():
        is_head = name.endswith(("classifier.weight", "out_proj.weight", "score.weight"))
        if is_head and "CLS" in (settings.get("task_type") or "") and ".lora_" not in name:
            config.num_labels = len(weights)
    model, report = loader.from_pretrained(
        base.checkpoint,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **options,
    )
    resized = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
    new = {*report["missing_keys"], *resized}
    known = {name.removeprefix("base_model.model.") for name in trained}
    if lacking := sorted(new - known):
        raise ValueError(f"neither has the weights {', '.join(lacking[:4])}")
    return merged(peft.PeftModel.from_pretrained(model, str(adapter)))
