"""A module with tensors in and tensors out, in a fixed order, as both formats need."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fastnn_client._errors import InputError

Batch = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output. Its shape includes the batch axis, and a free axis is -1."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class Flattened(torch.nn.Module):
    """Takes the example's tensors by position, and returns a tuple of the outputs that it keeps."""

    def __init__(
        self, model: torch.nn.Module, example: object, order: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._by_name = isinstance(example, Mapping)
        self._takes_mapping = isinstance(example, Mapping) and _takes_one_mapping(model, example)
        self.example = _name_inputs(model, example, keep_all=self._takes_mapping)
        if self._by_name and order and set(order) == self.example.keys():
            self.example = {name: self.example[name] for name in order}
        try:
            with torch.no_grad():
                given = self._call([tensor.clone() for tensor in self.example.values()])
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the model fails on the example batch: {error}") from error
        self._types = {name: type(value) for name, value in given.items()}
        self.available = self._picked = self.output_names = list(given)

    @property
    def tensor_outputs(self) -> list[str]:
        return [name for name, kind in self._types.items() if issubclass(kind, torch.Tensor)]

    def keep(self, outputs: Sequence[str] | None) -> "Flattened":
        """Keep the outputs of these names, or else rename them all."""
        given = self.available
        self._picked = list(outputs) if outputs and set(outputs) <= set(given) else given
        self.output_names = list(outputs or given)
        if len(set(self.output_names)) != len(self._picked):
            raise InputError(f"the model gives {given}, which {self.output_names} cannot name")
        if both := self.example.keys() & set(self.output_names):
            raise InputError(f"{min(both)} names an input and an output: pass output_names")
        for name in self._picked:
            if name not in self.tensor_outputs:
                raise InputError(
                    f"the output {name} is a {self._types[name].__name__}, and only tensors can "
                    "be served: choose outputs with output_names, or wrap the model"
                )
        return self

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self._call(tensors)
        # Triton has no tensors of rank 0.
        return tuple(x if x.dim() else x[None] for x in (outputs[name] for name in self._picked))

    def run(self, batch: Batch) -> Batch:
        with torch.no_grad():
            outputs = self(*(batch[name].clone() for name in self.example))
        return dict(zip(self.output_names, outputs, strict=True))

    def _call(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        named = dict(zip(self.example, tensors, strict=True))
        if self._takes_mapping:
            return _name_outputs(self.model(named))
        return _name_outputs(self.model(**named) if self._by_name else self.model(*tensors))


def forward_names(model: torch.nn.Module) -> tuple[list[str], bool]:
    """The names that `forward` takes, and whether it takes any other keyword too."""
    if isinstance(model, torch.jit.ScriptModule):
        schema = model.forward.schema  # type: ignore[attr-defined]
        return [argument.name for argument in schema.arguments[1:]], False
    found = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return names, any(p.kind is p.VAR_KEYWORD for p in found)


def _takes_one_mapping(model: torch.nn.Module, example: Mapping[str, Any]) -> bool:
    names, takes_any = forward_names(model)
    return len(names) == 1 and not takes_any and names[0] not in example


def _name_inputs(model: torch.nn.Module, example: object, *, keep_all: bool) -> Batch:
    names, takes_any = forward_names(model)
    if isinstance(example, Mapping):
        # In `forward`'s order, so that a tuple binds on the server as it does on the module.
        keys = [
            *(name for name in names if name in example),
            *(k for k in example if k not in names),
        ]
        taken = (key for key in keys if keep_all or takes_any or key in names)
        values = {key: example[key] for key in taken if key != "labels"}
    else:
        items = example if isinstance(example, tuple | list) else [example]
        names += [f"input{index}" for index in range(len(names), len(items))]
        values = dict(zip(names, items, strict=False))
    if not values:
        raise InputError(f"the example holds none of the model's inputs: {', '.join(names)}")
    return {name: _as_tensor(name, value) for name, value in values.items()}


def _as_tensor(name: str, value: Any) -> torch.Tensor:
    try:
        tensor = torch.as_tensor(value).detach().cpu().contiguous()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"the example's {name} is a {type(value).__name__}, not a tensor"
        ) from None
    if tensor.dim() == 0 or tensor.numel() == 0:
        raise InputError(f"the example's {name} has shape {list(tensor.shape)}: give it rows")
    return tensor


def _name_outputs(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping):
        named = dict(result)
    elif dataclasses.is_dataclass(result):
        named = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif hasattr(result, "_asdict"):
        named = result._asdict()
    elif isinstance(result, tuple | list):
        named = {f"output{index}": value for index, value in enumerate(result)}
    else:
        named = {"output": result}
    # A transformers cache belongs to one generation, and is no result.
    return {k: v for k, v in named.items() if v is not None and k != "past_key_values"}
