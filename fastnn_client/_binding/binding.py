"""Mapping a batch onto a model's inputs."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from fastnn_client._binding.arrays import to_array
from fastnn_client._binding.containers import is_data_frame, unpack
from fastnn_client._binding.devices import cast_on_device, finish_copies, lies_on
from fastnn_client._binding.shape_fitting import Shape, fit_shapes, fits, reshape
from fastnn_client._errors import InputError
from fastnn_client._protocol.messages import Reply, Tensor
from fastnn_client._protocol.served_model import ServedModel, VersionRecord, read_record
from fastnn_client._protocol.spec import TensorSpec

_log = logging.getLogger("fastnn_client")

_REMEMBERED_SHAPES = 512
_MASK = "attention_mask"
_RENAME = 'rename with input_names={"ours": "theirs"}, or --input-name OURS=THEIRS'


class Bound(NamedTuple):
    """Inputs ready to send. A batch axis that was added here comes off the outputs again."""

    inputs: tuple[Tensor, ...]
    rows: int | None
    added_batch_axis: bool


class Binder:
    """All that can be worked out once for a signature and the user's names for its tensors."""

    def __init__(self, model: ServedModel, gpu: torch.device | None) -> None:
        """Tensors on `gpu` are left there, as the server can read them there."""
        self._gpu = gpu
        self.spec = spec = model.spec
        input_names, output_names = model.input_names, model.output_names
        self._by_key = {declared.name: declared for declared in spec.inputs}
        self._check_known(input_names.values(), spec.inputs, "input")
        self._by_key |= {mine: self._by_key[name] for mine, name in input_names.items()}

        self._check_known(output_names.values(), spec.outputs, "output")
        self.output_names = {output.name: ours for ours, output in model.outputs.items()}
        if len(self.output_names) < len(spec.outputs) or output_names.keys() - model.outputs.keys():
            raise InputError("output_names must leave every output with one name of its own")
        self._model_output_names = output_names
        self._output_types = {output.name: output.datatype for output in spec.outputs}
        self._record = VersionRecord()
        with suppress(InputError):  # a damaged record is no reason to refuse a request
            version = model.model_version or "".join(spec.versions[-1:])
            self._record = read_record(spec.parameters, version)
        self._warned = False
        self._fitted: dict[Any, tuple[list[Shape], int | None, bool]] = {}

    def bind(self, batch: Any) -> Bound:
        if not self.spec.inputs and not self.spec.config_known:
            raise InputError(
                f"model {self.spec.name!r} declares no tensors, so no batch can be bound to it: "
                "list its inputs and outputs in its metadata on the server"
            )
        values = unpack(batch)
        by_columns = values is not batch and self._binds_by_columns(batch)
        if by_columns:
            values = {name: batch[name] for name in batch.columns}
        chosen = self._by_position(values) if isinstance(values, tuple) else self._by_name(values)
        if len(chosen) < len(self.spec.inputs):
            self._check_missing(chosen, values)
        if not isinstance(values, tuple):
            self._record.refuse_absent_inputs(values, self.spec.name)
            if _MASK in values and _MASK not in self._by_key:
                self._check_not_padded(values[_MASK])
        names, tensors, given = [], [], []
        for declared in self.spec.inputs:
            if declared.name in chosen:
                tensor = _convert(declared, chosen[declared.name], self._gpu)
                if by_columns and tensor.array.ndim == 1 < len(declared.shape):
                    tensor = tensor._replace(array=tensor.array[:, None])  # rows, and never one row
                names.append(declared.name)
                tensors.append(tensor)
                given.append(tensor.array.shape)

        key = (*names, *given)
        if (fitted := self._fitted.get(key)) is None:
            if len(self._fitted) >= _REMEMBERED_SHAPES:
                self._fitted.clear()
            used = [declared for declared in self.spec.inputs if declared.name in chosen]
            fitted = self._fitted[key] = fit_shapes(self.spec, list(zip(used, given, strict=True)))
            self._warn_of_joined_texts(used, given, fitted[0])
        shapes, rows, added_batch_axis = fitted
        return Bound(
            tuple(tensors if shapes == given else map(reshape, tensors, shapes)),
            rows,
            added_batch_axis,
        )

    def select_outputs(self, wanted: tuple[str, ...]) -> tuple[str, ...]:
        """The model's names for the outputs asked for; none stands for all."""
        if not wanted:
            return ()
        names = [self._model_output_names.get(name, name) for name in wanted]
        self._check_known(names, self.spec.outputs, "output")
        return tuple(dict.fromkeys(names))

    def expects(self, reply: Reply) -> bool:
        """Whether the model that was described could have sent `reply`."""
        types = self._output_types
        return all(types.get(name) == datatype for name, datatype, _ in reply.outputs)

    def _binds_by_columns(self, batch: Any) -> bool:
        """A table of features that names no input is the value of the model's only one."""
        return is_data_frame(batch) and (
            any(name in self._by_key for name in batch.columns)
            or sum(not declared.optional for declared in self.spec.inputs) > 1
        )

    def _by_position(self, values: tuple[Any, ...]) -> dict[str, Any]:
        if len(values) > len(self.spec.inputs):
            hint = ". A list binds by position: write the rows of one input as [rows]"
            raise InputError(f"got {len(values)} values, but {self._takes()}{hint}")
        pairs = zip(self.spec.inputs, values, strict=False)
        return {declared.name: value for declared, value in pairs if value is not None}

    def _by_name(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        chosen = {}
        for key, value in values.items():
            declared = self._by_key.get(key)
            if value is None or declared is None:
                continue
            if declared.name in chosen:
                raise InputError(f"input {declared.name!r} is given twice, once as {key!r}")
            chosen[declared.name] = value
        return chosen

    def _check_missing(
        self, chosen: Mapping[str, Any], values: Mapping[Any, Any] | tuple[Any, ...]
    ) -> None:
        keys = [] if isinstance(values, tuple) else [k for k in values if isinstance(k, str)]
        for key in keys:
            if key in self._by_key:
                continue
            for name, declared in self._by_key.items():
                if declared.name not in chosen and _nearly_spells(key, name):
                    raise InputError(f"{key!r} is no input: did you mean {name!r}? {self._takes()}")
        # Only the config says what is optional. Without it, the server is the judge.
        server_judges = not self.spec.config_known and bool(chosen)
        missing = [
            entry.name
            for entry in self.spec.inputs
            if entry.name not in chosen and not entry.optional and not server_judges
        ]
        if missing:
            got = f"the keys {', '.join(keys)}" if keys else f"{len(values)} values"
            unused = [key for key in keys if key not in self._by_key]
            hint = f". If these are other names for its inputs, {_RENAME}" if unused else ""
            raise InputError(
                f"no value for {', '.join(missing)}: got {got}, but {self._takes()}{hint}"
            )

    def _check_not_padded(self, mask: Any) -> None:
        if mask is not None and not to_array(mask, "FP64").all():
            raise InputError(
                f"the batch is padded (its {_MASK} has zeros), but the model takes no {_MASK} and "
                f"would read the padding as text; {self._takes()}. If one of these is the mask, "
                f"{_RENAME}"
            )

    def _warn_of_joined_texts(
        self, inputs: list[TensorSpec], given: list[Shape], fitted: list[Shape]
    ) -> None:
        """Where a row holds any number of texts, a flat list may have been meant as rows."""
        for declared, shape, new in zip(inputs, given, fitted, strict=True):
            is_list = declared.datatype == "BYTES" and len(shape) == 1 and shape[0] > 1
            if is_list and new == (1, *shape) and declared.shape[-1] == -1 and not self._warned:
                self._warned = True
                _log.warning(
                    "the %d texts for input %s are sent as one row. For a row each, write "
                    '[["a"], ["b"]]; for one row, [["a", "b"]]',
                    shape[0],
                    declared,
                )

    def _check_known(self, names: Any, declared: tuple[TensorSpec, ...], kind: str) -> None:
        known = [entry.name for entry in declared]
        for name in names:
            if name not in known:
                raise InputError(
                    f"model {self.spec.name!r} has no {kind} {name!r}; it has {', '.join(known)}"
                )

    def _takes(self) -> str:
        return f"model {self.spec.name!r} takes {', '.join(map(str, self.spec.inputs))}"


def _convert(declared: TensorSpec, value: Any, gpu: torch.device | None) -> Tensor:
    stays = gpu is not None and lies_on(value, gpu)
    if stays and (cast := cast_on_device(value, declared.datatype)) is not None:
        finish_copies(cast.device)
        return Tensor(declared.name, declared.datatype, cast)
    try:
        array = to_array(value, declared.datatype)
        if (
            isinstance(value, (list, tuple))
            and array.ndim == 2
            and array.size > 1
            and isinstance(value[0], torch.Tensor)
            and fits(array.shape[::-1], declared.shape)
        ):
            raise InputError(
                "a list of tensors may hold rows or, from a DataLoader's default collation, "
                "columns. Join them with torch.stack, along dim=0 for rows and dim=1 for columns"
            )
    except InputError as error:
        raise InputError(f"input {declared}: {error}") from None
    return Tensor(declared.name, declared.datatype, array)


def _nearly_spells(key: str, name: str) -> bool:
    """Whether only case and one added, dropped, changed or swapped letter tell them apart."""
    short, long = sorted((key.lower(), name.lower()), key=len)
    same = next(
        (i for i, (a, b) in enumerate(zip(short, long, strict=False)) if a != b), len(short)
    )
    short, long = short[same:], long[same:]
    swapped = short[:2] == long[:2][::-1] and short[2:] == long[2:]
    return short == long[1:] or (len(short) == len(long) and (short[1:] == long[1:] or swapped))
