"""The ensemble `NAME-text`, which puts a tokenizer before a model and its decoding after it."""

import copy
import json
import platform
import shutil
import sys
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from tritonclient.grpc import model_config_pb2

from fastnn_client._errors import InputError
from fastnn_client._export.cache import announce, cached, pip
from fastnn_client._export.config import ModelConfig, read_config
from fastnn_client._export.publishing import publish
from fastnn_client._protocol.served_model import FORMAT_VERSION, VersionRecord

_RUNTIME = Path(__file__).with_name("runtime")
_TEXT: dict[str, Any] = {"data_type": "TYPE_STRING", "dims": [1]}


def has_ensemble(folder: Path) -> bool:
    return folder.with_name(f"{folder.name}-text-encode").is_dir()


class Ensemble(NamedTuple):
    """What is ready in the folder `staged`, before the model itself is published."""

    staged: Path
    processor: Any
    output: str  # the one of the model's that is decoded

    @classmethod
    def prepare(cls, processor: Any, staged: Path) -> "Ensemble":
        """`processor` is the one for the new version, if it has one."""
        if not hasattr(processor, "raw_text"):
            raise InputError(
                "a model that takes raw text is made of a classifier, reranker or embedder that "
                "has a fast tokenizer, is batched, and keeps its usual inputs and outputs"
            )
        output, *others = processor.outputs_read(list(processor.served_model.outputs))
        if others or len(processor.served_model.outputs[output].shape) != 2:
            raise InputError("a model that takes raw text cannot leave a prompt out of its pooling")
        for step in ("encode", "decode", "ensemble"):
            (staged / step).mkdir(parents=True)
        _write_encoder(processor, staged / "encode")
        raw_text = processor.raw_text(output)
        settings = {"steps": raw_text.steps, "labels": raw_text.options.get("labels")}
        _write_step(staged / "decode", settings)
        return cls(staged, processor, output)

    def publish(self, folder: Path, version: int, record: VersionRecord) -> None:
        """Each step is named with its version, so that no labels meet another version's scores."""
        model, name = read_config(folder), f"{folder.name}-text"
        options = self.processor.raw_text(self.output).options
        rows = min(model.max_batch_size, self.processor.max_batch_rows or model.max_batch_size)
        (size,) = next(port.dims for port in model.output if port.name == self.output)
        texts, answers = [{"name": "text", **_TEXT}], [{"name": "label", **_TEXT}]
        if "labels" in options:
            texts.append({"name": "text_pair", "optional": True, **_TEXT})
            answers.append({"name": "scores", "data_type": "TYPE_FP32", "dims": [size]})
        else:
            size = min(size, self.processor.truncate_dim or size)
            answers = [{"name": "embedding", "data_type": "TYPE_FP32", "dims": [size]}]
        tokens = [_plain(port) for port in model.input]
        numbers = [_plain(port) for port in model.output if port.name == self.output]
        ensemble = model_config_pb2.ModelConfig(
            platform="ensemble", max_batch_size=rows, input=texts, output=answers
        )
        for step, inputs, outputs in (
            ("encode", texts, tokens),
            ("", tokens, numbers),
            ("decode", numbers, answers),
        ):
            ensemble.ensemble_scheduling.step.add(
                model_name=f"{name}-{step}" if step else folder.name,
                model_version=version,
                input_map={port["name"]: port["name"] for port in inputs},
                output_map={port["name"]: port["name"] for port in outputs},
            )
            if step:
                config = _python_model(rows, inputs, outputs)
                own = VersionRecord(FORMAT_VERSION)
                publish(
                    self.staged / step, config, own, folder.with_name(f"{name}-{step}"), version
                )
        kept = {"weights": record.weights, "precision": record.precision, "options": options}
        own = VersionRecord(FORMAT_VERSION, record.task, **kept)
        publish(self.staged / "ensemble", ensemble, own, folder.with_name(name), version)
        announce(f"{name} takes raw text, and answers with version {version}")


def _plain(port: Any) -> dict[str, Any]:
    return {"name": port.name, "data_type": port.data_type, "dims": list(port.dims)}


def _python_model(rows: int, inputs: list[Any], outputs: list[Any]) -> ModelConfig:
    return model_config_pb2.ModelConfig(
        backend="python",
        max_batch_size=rows,
        input=inputs,
        output=outputs,
        instance_group=[{"kind": "KIND_CPU"}],
    )


def _write_encoder(processor: Any, folder: Path) -> None:
    tokenizer, pad_id = processor.tokenizer, processor.pad_values["input_ids"]
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.enable_truncation(processor.max_length, direction=tokenizer.truncation_side)
    backend.enable_padding(
        direction=processor.padding_side, pad_id=pad_id, pad_type_id=tokenizer.pad_token_type_id
    )
    backend.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "inputs": list(processor.served_model.inputs),
        "segments": "token_type_ids" in tokenizer.model_input_names,
        "split_special_tokens": tokenizer.split_special_tokens,
        "prompt": getattr(processor, "prompt", ""),
        "lowercase": getattr(processor, "lowercase", False),
    }
    _write_step(folder, settings)
    shutil.copytree(_tokenizers(), folder / "packages", ignore=shutil.ignore_patterns(".*"))


def _write_step(folder: Path, settings: dict[str, Any]) -> None:
    shutil.copyfile(_RUNTIME / f"{folder.name}.py", folder / "model.py")
    (folder / "settings.json").write_text(json.dumps(settings), encoding="utf-8")


def _tokenizers() -> Path:
    """Our own release, in the Linux build that every Python from 3.10 on can load."""
    wanted = f"tokenizers=={metadata.version('tokenizers')}"
    machine = platform.machine() if sys.platform == "linux" else "x86_64"

    def install(folder: Path) -> None:
        announce(f"Fetching {wanted} for the server, once")
        systems = [f"--platform={name}_{machine}" for name in ("manylinux2014", "manylinux_2_28")]
        options = ["--python-version=3.10", "--no-deps", "--no-compile", "--no-user"]
        pip(sys.executable, "install", wanted, *systems, *options, f"--target={folder}")

    return cached(f"packages/any-{machine}/{wanted.replace('==', '-')}", install)
