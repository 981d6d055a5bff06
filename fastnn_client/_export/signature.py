"""A module with tensors in and tensors out, in a fixed order, as both formats need."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from fastnn_client._errors import InputError

Batch = dict[str, torch.Tensor]
Deriving = Callable[[dict[str, Any]], dict[str, Any]]

# Arguments that change no output. A mask that a model lacks is refused where it hides something.
_HARMLESS = {"labels", "start_positions", "end_positions", "attention_mask", "use_cache"}
_HARMLESS |= {"return_dict", "output_attentions", "output_hidden_states"}


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output. Its shape includes the batch axis, and a free axis is -1."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def datatype(self) -> str:
        return str(self.dtype).removeprefix("torch.").replace("float", "fp").upper()


class Flattened(torch.nn.Module):
    """Takes the example's tensors by position, and returns a tuple of the outputs that it keeps."""

    def __init__(
        self,
        model: torch.nn.Module,
        example: object,
        order: Sequence[str] | None = None,
        derive: Deriving = dict,
    ) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._derive = derive
        self._by_name = isinstance(example, Mapping)
        self._takes_mapping = isinstance(example, Mapping) and _takes_one_mapping(model, example)
        self.example = _name_inputs(model, example, keep_all=self._takes_mapping)
        if self._by_name and order and set(order) == self.example.keys():
            self.example = {name: self.example[name] for name in order}
        try:
            with torch.no_grad():
                result = self._call(twin(model), [x.clone() for x in self.example.values()])
                given = derive(_name_outputs(result))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the model fails on the example batch: {error}") from error
        self._types = {name: type(value) for name, value in given.items()}
        self._is_scalar = {name: getattr(value, "ndim", 1) == 0 for name, value in given.items()}
        self.returns = _kind_of(result)
        self.available = self._picked = self.output_names = list(given)

    @property
    def tensor_outputs(self) -> list[str]:
        return [name for name, kind in self._types.items() if issubclass(kind, torch.Tensor)]

    @property
    def scalars(self) -> list[str]:
        pairs = zip(self.output_names, self._picked, strict=True)
        return [name for name, own in pairs if self._is_scalar[own]]

    def absent_inputs(self, original: Any) -> list[str]:
        """The arguments that the original also takes, and that could change its answer."""
        names = [] if self._takes_mapping else forward_names(original)[0]
        has_one_segment = getattr(getattr(original, "config", None), "type_vocab_size", 2) < 2
        harmless = _HARMLESS | ({"token_type_ids"} if has_one_segment else set())
        return [name for name in names if name not in self.example and name not in harmless]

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
        return self._kept(self._call(self.model, tensors))

    def run(self, batch: Batch) -> Batch:
        with torch.no_grad():
            result = self._call(twin(self.model), [batch[name].clone() for name in self.example])
            return dict(zip(self.output_names, self._kept(result), strict=True))

    def _call(self, model: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Any:
        named = dict(zip(self.example, tensors, strict=True))
        if self._takes_mapping:
            return model(named)
        return model(**named) if self._by_name else model(*tensors)

    def _kept(self, result: Any) -> tuple[torch.Tensor, ...]:
        outputs = self._derive(_name_outputs(result))
        # Triton has no tensors of rank 0.
        return tuple(x if x.dim() else x[None] for x in (outputs[name] for name in self._picked))


def is_transformers(model: torch.nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def twin(model: torch.nn.Module) -> torch.nn.Module:
    """A copy that shares its weights. BigBird, for one, changes itself for good as it runs."""
    if any(map(is_transformers, model.modules())):
        shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        with suppress(Exception):  # a subclass may hold anything
            return copy.deepcopy(model, shared)
    return model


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


def _kind_of(result: Any) -> str | None:
    if isinstance(result, tuple):
        return "namedtuple" if hasattr(result, "_asdict") else "tuple"
    return "list" if isinstance(result, list) else "tensor" if torch.is_tensor(result) else None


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
