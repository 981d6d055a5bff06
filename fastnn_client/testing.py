"""A client that needs no server, for your unit tests."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, overload

import torch

from fastnn_client._binding.arrays import to_array
from fastnn_client._binding.shape_fitting import fits
from fastnn_client._clients.asynchronous import AsyncFastNNClient
from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import FastNNError, InputError, ModelNotFound, ServerError
from fastnn_client._export import in_memory, shapes
from fastnn_client._export.signature import Batch, Flattened, forward_names
from fastnn_client._protocol.datatypes import TORCH_TYPES
from fastnn_client._protocol.messages import Answer, Query, Reply, Request, Tensor
from fastnn_client._protocol.outputs import to_torch
from fastnn_client._protocol.served_model import CHECKPOINT_PARAMETER
from fastnn_client._protocol.spec import ModelSpec, TensorSpec
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.waiting import IOMode
from fastnn_client.processors.dummy_inputs import dummy_main_input

__all__ = ["fake_client"]

_MAX_BATCH_SIZE = 32
_DATATYPES = {dtype: name for name, dtype in TORCH_TYPES.items()}
_running = threading.RLock()  # a module is put in eval mode for each request, and back


@overload
def fake_client(
    model: Callable[..., Any],
    spec: ModelSpec | None = None,
    *,
    example: object = None,
    asynchronous: Literal[False] = False,
    **options: Any,
) -> FastNNClient: ...


@overload
def fake_client(
    model: Callable[..., Any],
    spec: ModelSpec | None = None,
    *,
    example: object = None,
    asynchronous: Literal[True],
    **options: Any,
) -> AsyncFastNNClient: ...


def fake_client(
    model: Callable[..., Any],
    spec: ModelSpec | None = None,
    *,
    example: object = None,
    asynchronous: bool = False,
    **options: Any,
) -> FastNNClient | AsyncFastNNClient:
    """A real client whose model runs in this process. It binds, casts and fails as any other.

    Args:
        model: A torch module, or a function. A function gets the inputs as keywords if it has
            those names, and else in the spec's order. It returns a tensor, a tuple or a mapping,
            and yields them if the spec is decoupled. A `FastNNError` that it raises reaches the
            caller as it is, and any other error as a `ServerError`.
        spec: The inputs and outputs. A function needs one.
        example: A batch that the module takes, from which its spec is found. Left out, it is
            made up from a transformers model's config, or from any other module's first layer.
        asynchronous: Return an `AsyncFastNNClient`.
        **options: The client's keywords, such as `input_names` or `hooks`. `retries` is 0 unless
            it is given.

    Returns:
        A client that `request`, `predict`, `evaluate` and the rest can be used with.

    Raises:
        InputError: The spec is missing and cannot be found.

    Examples:
        >>> from fastnn_client.testing import fake_client
        >>> fake = fake_client(torch.nn.Linear(4, 2))
        >>> fake.request({"input": [[1, 2, 3, 4]]})["output"].shape
        torch.Size([1, 2])
    """
    if isinstance(model, torch.nn.Module):
        with in_memory.for_inference(in_memory.unwrapped(model)) as module:
            model, spec = _described(module, example) if spec is None else (module, spec)
    if not isinstance(spec, ModelSpec):
        raise InputError("a function does not show its inputs and outputs: pass spec=ModelSpec()")
    spec = replace(spec, versions=spec.versions or ("1",))
    kind = AsyncFastNNClient if asynchronous else FastNNClient
    client = kind("https://fake.invalid", spec.name, **{"retries": 0, **options})
    return client._with_settings(transport=partial(_InProcess, model, spec))


def _described(module: Any, example: object) -> tuple[torch.nn.Module, ModelSpec]:
    """The module with its inputs and outputs in a fixed order, and the spec that an export has."""
    free_axes, parameters = None, []
    if in_memory.is_transformers(module):
        if (origin := in_memory.origin_of(module)) and in_memory.has_labels_of(module, origin):
            parameters.append((CHECKPOINT_PARAMETER, origin.checkpoint))
        if example is None:
            example, free_axes = dummy_main_input(module, origin.checkpoint if origin else None)
    try:
        flat = Flattened(module, _guess_example(module) if example is None else example)
    except InputError as error:
        raise InputError(f"{error}. Pass a batch that the module takes as example=") from error
    batch = flat.keep(flat.tensor_outputs).example
    rows = 1 + len(next(iter(batch.values())))
    more = shapes.with_rows(batch, rows)
    is_batched = shapes.runs(flat, more) and all(len(x) == rows for x in flat.run(more).values())
    other = shapes.resized(
        more if is_batched else batch, shapes.free_sizes(flat, batch, int(is_batched), free_axes)
    )
    return flat, ModelSpec(
        type(module).__name__.strip("_").lower(),
        inputs=_tensor_specs(batch, other),
        outputs=_tensor_specs(flat.run(batch), flat.run(other)),
        max_batch_size=_MAX_BATCH_SIZE * is_batched,
        _parameters=tuple(parameters),
    )


def _guess_example(module: torch.nn.Module) -> tuple[torch.Tensor, ...]:
    """For each required argument, two rows of what the first layer with weights takes."""
    layer: Any = next((part for part in module.modules() if list(part.parameters(False))), None)
    dtype = next(module.parameters(), torch.empty(0)).dtype
    if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag):
        rows = torch.ones(2, 3, dtype=torch.int64)
    elif layer is not None and hasattr(layer, "in_channels"):
        rows = torch.ones(2, layer.in_channels, *[64] * len(layer.kernel_size), dtype=dtype)
    else:
        rows = torch.ones(2, getattr(layer, "in_features", 3), dtype=dtype)
    found = inspect.signature(module.forward).parameters
    return tuple(
        rows for name in forward_names(module)[0] if found[name].default is found[name].empty
    )


def _tensor_specs(one: Batch, other: Batch) -> tuple[TensorSpec, ...]:
    """An axis is free where two batches differ."""
    return tuple(
        TensorSpec(
            name,
            _DATATYPES[x.dtype],
            tuple(a if a == b else -1 for a, b in zip(x.shape, other[name].shape, strict=True)),
        )
        for name, x in one.items()
    )


class _InProcess:
    """The transport, which plays the server."""

    connections_made = 0

    def __init__(self, model: Callable[..., Any], spec: ModelSpec, io: IOMode) -> None:
        self._model, self._spec, self._blocks = model, spec, io.blocks

    async def infer(self, request: Request, deadline: Deadline) -> Reply:
        reply = await (await self.stream(request, deadline)).read(deadline)
        assert reply is not None
        return reply

    async def stream(self, request: Request, deadline: Deadline) -> "_Replies":
        return _Replies(self._replies(request), self._blocks)

    async def ask(self, query: Query, deadline: Deadline) -> Answer:
        spec = self._spec
        name, version = query.fields.get("name", spec.name), query.fields.get("version")
        if name != spec.name or (version and version not in spec.versions):
            raise ModelNotFound(f"Request for unknown model: {name!r} is not found")
        ready = {"name": spec.name, "version": spec.versions[-1], "state": "READY"}
        answers: dict[str, dict[str, Any]] = {
            "ModelMetadata": _metadata(spec),
            "ModelConfig": _config(spec),
            "RepositoryIndex": {"models": [ready]},
            "ServerLive": {"live": True},
            "ServerReady": {"ready": True},
            "ModelReady": {"ready": True},
        }
        if query.method not in answers:
            raise ServerError(f"a fake client has no {query.method}")
        return Answer(answers[query.method], answers[query.method])

    async def close(self) -> None:
        pass

    def _replies(self, request: Request) -> Iterator[Reply]:
        spec = self._spec
        try:
            given = self._run({t.name: to_torch(t, copy=True) for t in request.inputs})
            for result in given if spec.decoupled else [given]:
                yield Reply(
                    spec.name, request.call.version or spec.versions[-1], self._outputs(result)
                )
        except FastNNError:
            raise
        except Exception as error:
            raise ServerError(f"{type(error).__name__}: {error}") from error

    def _run(self, inputs: dict[str, Any]) -> Any:
        if not isinstance(model := self._model, torch.nn.Module):
            return _call(model, model, inputs)
        with _running, in_memory.for_inference(model), torch.no_grad():
            return _call(model, model.forward, inputs)

    def _outputs(self, result: Any) -> tuple[Tensor, ...]:
        declared = {output.name: output for output in self._spec.outputs}
        if not isinstance(result, Mapping):
            values = result if isinstance(result, tuple) else (result,)
            result = dict(zip(declared, values, strict=True))
        outputs = []
        for name, output in declared.items():
            if name not in result and self._spec.decoupled:
                continue
            try:
                array = to_array(result[name], output.datatype).copy()
            except InputError as error:
                raise ServerError(f"output {output}: {error}") from None
            if not (self._spec.decoupled or fits(array.shape, output.shape)):
                raise ServerError(f"the model gave the shape {list(array.shape)} for {output}")
            outputs.append(Tensor(name, output.datatype, array))
        return tuple(outputs)


@dataclass
class _Replies:
    replies: Iterator[Reply]
    blocks: bool

    async def read(self, deadline: Deadline) -> Reply | None:
        step: Callable[[], Reply | None] = partial(next, self.replies, None)
        reply = step() if self.blocks else await asyncio.to_thread(step)
        deadline.remaining()  # raises if the model took too long
        return reply

    def close(self) -> None:
        self.replies = iter(())  # dropping a generator closes it


def _call(model: Callable[..., Any], shown: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    try:
        inspect.signature(shown).bind(**inputs)
    except (TypeError, ValueError):
        return model(*inputs.values())
    return model(**inputs)


def _metadata(spec: ModelSpec) -> dict[str, Any]:
    inputs, outputs = ([vars(t) for t in tensors] for tensors in (spec.inputs, spec.outputs))
    return {
        "name": spec.name,
        "versions": list(spec.versions),
        "inputs": inputs,
        "outputs": outputs,
    }


def _config(spec: ModelSpec) -> dict[str, Any]:
    return {
        "max_batch_size": spec.max_batch_size or 0,
        "input": [{"name": tensor.name, "optional": tensor.optional} for tensor in spec.inputs],
        "model_transaction_policy": {"decoupled": spec.decoupled},
        "sequence_batching": {} if spec.stateful else None,
        "parameters": {name: {"string_value": text} for name, text in spec.parameters.items()},
    }
