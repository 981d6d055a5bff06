"""Loads a transformers checkpoint as the module that is exported."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fastnn_client._export.origin import Origin, find_origin
from fastnn_client._values import tasks
from fastnn_client._values.errors import InputError

_LOADERS = {
    tasks.QUESTION_ANSWERING: "AutoModelForQuestionAnswering",
    tasks.TEXT_CLASSIFICATION: "AutoModelForSequenceClassification",
    tasks.TOKEN_CLASSIFICATION: "AutoModelForTokenClassification",
    tasks.EMBEDDING: "AutoModel",
    tasks.IMAGE_CLASSIFICATION: "AutoModelForImageClassification",
    tasks.OBJECT_DETECTION: "AutoModelForObjectDetection",
}

_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
# From timm's names for a ResNet's weights to transformers' own.
_RESNET_KEYS = {
    r"model\.conv1\.": "model.embedder.embedder.convolution.",
    r"model\.bn1\.": "model.embedder.embedder.normalization.",
    **{
        rf"model\.layer{i + 1}\.(\d+)\.{old}\.": rf"model.encoder.stages.{i}.layers.\1.{new}."
        for i in range(4)
        for old, new in {
            **{f"conv{k + 1}": f"layer.{k}.convolution" for k in range(3)},
            **{f"bn{k + 1}": f"layer.{k}.normalization" for k in range(3)},
            r"downsample\.0": "shortcut.convolution",
            r"downsample\.1": "shortcut.normalization",
        }.items()
    },
}


def load_model(
    checkpoint: str | os.PathLike[str], task: str | None = None, trust_remote_code: bool = False
) -> torch.nn.Module:
    """Load a checkpoint in FP32 and eval mode. Weights that it lacks are an error, not random."""
    origin = find_origin(checkpoint)
    task = origin.task(task)
    try:
        with _without_load_report():
            model, report = _load(origin, task, trust_remote_code)
    except Exception as error:  # each architecture and file format raises its own
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{checkpoint} needs its own Python code to load. Read that code, and if you "
                "trust it, pass --trust-remote-code (trust_remote_code=True)"
            ) from None
        reason = str(error).strip().partition("\nModel type should be")[0]
        raise InputError(f"{checkpoint} could not be loaded for {task}: {reason}") from error
    unused = ("pooler.",) if task == tasks.EMBEDDING else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise InputError(
            f"{checkpoint}, a {origin.architecture}, was not trained for {task}: "
            f"it lacks the weights {', '.join(missing[:4])}"
        )
    module: torch.nn.Module = model.eval()
    return module


def _load(origin: Origin, task: str, trust_remote_code: bool) -> Any:
    import transformers

    loader = _LOADERS[task]
    if task == tasks.EMBEDDING and origin.architecture.endswith("EncoderModel"):
        loader = "AutoModelForTextEncoding"  # AutoModel would add a decoder
    return getattr(transformers, loader).from_pretrained(
        origin.checkpoint,
        dtype=torch.float32,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        **_without_timm(origin.config),
    )


def _without_timm(config: dict[str, Any]) -> dict[str, Any]:
    """DETR as published needs timm, and so torchvision. transformers has the same ResNet."""
    import transformers

    inner = config.get("backbone_config") or {}
    uses_timm = inner.get("model_type") == "timm_backbone" or not inner
    depths = _RESNET_DEPTHS.get(inner.get("backbone") or config.get("backbone") or "resnet50")
    dilated = config.get("dilation") or inner.get("output_stride") not in (None, 32)
    if config.get("model_type") != "detr" or not uses_timm or not depths or dilated:
        return {}
    backbone = transformers.AutoConfig.for_model("resnet", depths=depths, out_indices=[1, 2, 3, 4])
    settings = {key: value for key, value in config.items() if "backbone" not in key}
    return {
        "config": transformers.DetrConfig(**settings, backbone_config=backbone),
        "key_mapping": _RESNET_KEYS,
    }


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Missing weights become an error, and unused ones do no harm."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    # Downloads keep their progress bars; mapping weights takes a moment and needs none.
    set_hook = getattr(logging, "set_tqdm_hook", lambda hook: None)
    hook = set_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
    try:
        yield
    finally:
        set_hook(hook)
        logging.set_verbosity(level)
