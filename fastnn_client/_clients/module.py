"""A served model where a `torch.nn.Module`, or a transformers model, is expected."""

import inspect
import keyword
import logging
from collections import namedtuple
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from fastnn_client._errors import FastNNError, InputError
from fastnn_client._protocol.served_model import ServedModel, VersionRecord
from fastnn_client.processors._table import TASKS, processor_class
from fastnn_client.processors.losses import CAUSAL_CLASSES

if TYPE_CHECKING:
    from fastnn_client._clients.blocking import FastNNClient

logger = logging.getLogger(__name__)

_IGNORED_LABEL = -100
_SPAN_LABELS = ("start_positions", "end_positions")
# What a transformers model assumes where it is not given these.
_DEFAULTS = {"attention_mask": torch.ones_like, "token_type_ids": torch.zeros_like}


class ServedModule(torch.nn.Module):
    input_modalities: tuple[str, ...] = ()

    def __init__(self, client: "FastNNClient", device: torch.device | None) -> None:
        super().__init__()
        self.client = client
        # Holds no numbers. It follows .to(), and answers next(model.parameters()).device.
        self.placeholder = torch.nn.Parameter(torch.empty(0, device=device), requires_grad=False)
        self.config: Any = None
        self._task: str | None = None
        self._has_warned = False
        with suppress(FastNNError):  # the server need not be up yet, and a call says what is wrong
            from fastnn_client.processors.served_checkpoint import served_config

            record = ServedModel.of(client).record
            self._task, self.config = record.task, served_config(record)
            self.main_input_name = next(iter(self._input_names()), "")
            self.__class__ = self._own_class(record)

    def __reduce__(self) -> Any:
        return ServedModule, (self.client, None), self.__dict__

    @property
    def device(self) -> torch.device:
        return self.placeholder.device

    @property
    def dtype(self) -> torch.dtype:
        return self.placeholder.dtype

    @property
    def accepts_loss_kwargs(self) -> bool:
        """Whether a Trainer gives the number to divide the loss by, as it does a causal model."""
        return type(self).__name__.endswith(CAUSAL_CLASSES)

    @property
    def loss_type(self) -> str | None:
        """By this a Trainer knows that the first label of a row does not count."""
        return "ForCausalLM" if type(self).__name__.endswith("ForCausalLM") else None

    def can_generate(self) -> bool:
        return False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        as_tuple = kwargs.pop("return_dict", None) is False
        batch = self._batch(args, kwargs)
        served = self.client.request(batch)
        record = served._model.record if served._model else VersionRecord()
        theirs = self.client.output_names
        values = {
            name: value.squeeze(-1) if theirs.get(name, name) in record.added_axis else value
            for name, value in served.items()
        }
        if not record.returns and "loss" not in values:
            loss = self._loss(values, batch)
            values = values if loss is None else {"loss": loss, **values}
        moved = {k: x.to(self.device) if torch.is_tensor(x) else x for k, x in values.items()}
        return _returned(moved, record.returns or ("tuple" if as_tuple else None))

    def _input_names(self) -> list[str]:
        ours = {theirs: name for name, theirs in self.client.input_names.items()}
        return [ours.get(declared.name, declared.name) for declared in self.client.spec.inputs]

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_whole = len(args) == 1 and not isinstance(args[0], list)
        if not kwargs and (self.config is None or not all(map(torch.is_tensor, args))):
            return args[0] if is_whole else args
        names = self._input_names()
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            raise InputError(
                f"too many values, or one given twice, for the inputs {', '.join(names)}"
            )
        given = dict(zip(names, args, strict=False)) | kwargs
        batch = {name: value for name, value in given.items() if value is not None}
        if self.config is not None and torch.is_tensor(ids := batch.get("input_ids")):
            absent = (name for name in _DEFAULTS if name in names and name not in batch)
            batch |= {name: _DEFAULTS[name](ids) for name in absent}
        return batch

    def _loss(self, outputs: Mapping[str, Any], batch: Any) -> torch.Tensor | None:
        labels = ("labels", *_SPAN_LABELS)
        if not isinstance(batch, Mapping) or all(batch.get(name) is None for name in labels):
            return None
        from fastnn_client.processors.heads import Head

        recipe = processor_class(self._task).head if self._task in TASKS else Head()
        try:
            batch = _on_cpu(batch)
            loss = recipe.loss(_on_cpu(outputs), batch, self.config)
            if loss is not None and self.accepts_loss_kwargs and "num_items_in_batch" in batch:
                counted = batch["labels"][..., 1:].ne(_IGNORED_LABEL).sum()
                loss = loss * counted / batch["num_items_in_batch"]
        except Exception as error:  # the labels may be another model's, as in distillation
            if not self._has_warned:
                self._has_warned = True
                logger.warning("model %r gives no loss: %s", self.client.model_name, error)
            return None
        return loss

    def _own_class(self, record: VersionRecord) -> type["ServedModule"]:
        """transformers finds a model's inputs and labels by its class's name and `forward`."""
        ours = {theirs: name for name, theirs in self.client.output_names.items()}
        outputs = {ours.get(output.name, output.name) for output in self.client.spec.outputs}
        has_spans = {"start_logits", "end_logits"} <= outputs
        usual_name = "ServedModuleForQuestionAnswering" if has_spans else "ServedModule"
        name = (getattr(self.config, "architectures", None) or [usual_name])[0]
        inputs = [n for n in self._input_names() if n.isidentifier() and not keyword.iskeyword(n)]
        others = [*(_SPAN_LABELS if has_spans else ["labels"]), "return_dict"]
        # A Trainer would drop the columns that must be refused, were they not named here.
        others += filter(str.isidentifier, record.absent_inputs)
        parameter = inspect.Parameter
        parameters = {"self": parameter("self", parameter.POSITIONAL_ONLY)}
        for names, kind in (
            (inputs, parameter.POSITIONAL_OR_KEYWORD),
            (others, parameter.KEYWORD_ONLY),
        ):
            for one in names:
                parameters.setdefault(one, parameter(one, kind, default=None))
        parameters.setdefault("kwargs", parameter("kwargs", parameter.VAR_KEYWORD))

        def forward(self: ServedModule, /, *args: Any, **kwargs: Any) -> Any:
            return ServedModule.forward(self, *args, **kwargs)

        vars(forward)["__signature__"] = inspect.Signature(list(parameters.values()))
        return type(str(name), (ServedModule,), {"forward": forward})


def _returned(values: dict[str, Any], kind: str | None) -> Any:
    """The outputs in the form in which the original module gave them."""
    if kind == "tensor":
        return next(iter(values.values()))
    if kind == "namedtuple":
        return _named_tuple(tuple(values))(*values.values())
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(values.values())
    from fastnn_client._clients.module_outputs import ModuleOutputs

    return ModuleOutputs(values)


@cache
def _named_tuple(names: tuple[str, ...]) -> Any:
    return namedtuple("Outputs", names, rename=True)


def _on_cpu(value: Any) -> Any:
    """On a GPU, a label that is out of range would end the process's use of the device."""
    if isinstance(value, Mapping):
        return {name: _on_cpu(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_on_cpu, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value
