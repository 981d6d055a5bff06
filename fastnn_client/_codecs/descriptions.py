"""A model's metadata and config as one `ModelSpec`."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from fastnn_client._errors import InputError, ProtocolError
from fastnn_client._protocol.served_model import read_record
from fastnn_client._protocol.spec import Export, ModelSpec, TensorSpec


def read_spec(name: str, metadata: dict[str, Any], config: dict[str, Any] | None) -> ModelSpec:
    """`config` is `None` where the server restricts it or, not being Triton, has none."""
    shown = config or {}
    try:
        batching = shown.get("sequence_batching")
        groups = shown.get("instance_group", ())
        versions = read_versions(metadata)
        parameters = {k: v.get("string_value", "") for k, v in shown.get("parameters", {}).items()}
        return ModelSpec(
            name=name,
            versions=versions,
            platform=str(metadata.get("platform") or ""),
            inputs=_tensors(metadata["inputs"], shown.get("input", ())),
            outputs=_tensors(metadata["outputs"], shown.get("output", ())),
            max_batch_size=None if config is None else int(shown.get("max_batch_size", 0)),
            decoupled=bool(shown.get("model_transaction_policy", {}).get("decoupled")),
            # An iterative sequence is one request, for which the server makes the id.
            stateful=batching is not None and not batching.get("iterative_sequence"),
            instances=sum(int(g.get("count", 1)) * (len(g.get("gpus", ())) or 1) for g in groups)
            or 1,
            _parameters=tuple(sorted(parameters.items())),
            _exports=_exports(parameters, versions),
            _sequence_id_type=_sequence_id_type(batching or {}),
        )
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ProtocolError(f"the description of model {name!r} is malformed: {error!r}") from None


def read_versions(metadata: dict[str, Any]) -> tuple[str, ...]:
    """The versions that are ready, oldest first."""
    versions = metadata.get("versions") or []
    if not isinstance(versions, list) or not all(type(v) in (str, int) for v in versions):
        raise ProtocolError(f"a model's versions are malformed: {str(versions)[:300]}")
    # Triton numbers them. Other servers have names, such as v0.10.1, whose numbers count too.
    return tuple(sorted(map(str, versions), key=lambda v: re.sub(r"\d+", _padded, v)))


def _exports(parameters: Mapping[str, str], versions: tuple[str, ...]) -> dict[str, Export]:
    """For the versions that record their weights."""
    exports = {}
    for version in versions:
        with contextlib.suppress(InputError):  # a damaged record is no reason to refuse a request
            if (record := read_record(parameters, version)).weights:
                reading = json.dumps([record.tokenizer, record.settings], sort_keys=True).encode()
                exports[version] = Export(record.weights, hashlib.sha256(reading).hexdigest())
    return exports


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)


def _tensors(listed: Any, configured: Any) -> tuple[TensorSpec, ...]:
    by_name = {entry["name"]: entry for entry in configured}
    tensors = []
    for entry in listed or ():
        config = by_name.get(entry["name"], {})
        is_shape = bool(config.get("is_shape_tensor"))
        # The metadata gives a shape tensor a batch axis that it does not have.
        shape = tuple(map(int, config["dims"] if is_shape else entry["shape"]))
        optional = bool(config.get("optional"))
        tensors.append(
            TensorSpec(str(entry["name"]), str(entry["datatype"]), shape, optional, is_shape)
        )
    return tuple(tensors)


def _sequence_id_type(batching: dict[str, Any]) -> str:
    for control_input in batching.get("control_input", ()):
        for control in control_input.get("control", ()):
            if control.get("kind") == "CONTROL_SEQUENCE_CORRID":
                return str(control["data_type"]).removeprefix("TYPE_")
    return "UINT64"
