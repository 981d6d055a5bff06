"""A served model where a `torch.nn.Module` is expected."""

from typing import TYPE_CHECKING, Any

import torch

from fastnn_client._values.errors import InputError
from fastnn_client._values.outputs import Outputs

if TYPE_CHECKING:
    from fastnn_client._clients.blocking import FastNNClient


class ServedModule(torch.nn.Module):
    def __init__(self, client: "FastNNClient", device: torch.device | None) -> None:
        super().__init__()
        self.client = client
        # Holds no numbers. It follows .to(), and answers next(model.parameters()).device.
        self.placeholder = torch.nn.Parameter(torch.empty(0, device=device), requires_grad=False)

    @property
    def device(self) -> torch.device:
        return self.placeholder.device

    def forward(self, *args: Any, **kwargs: Any) -> Outputs:
        outputs = self.client.request(self._batch(args, kwargs))
        for name, value in outputs.items():
            if isinstance(value, torch.Tensor):
                outputs._tensors[name] = value.to(self.device)
        return outputs

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not kwargs:
            return args[0] if len(args) == 1 and not isinstance(args[0], list) else args
        names = [declared.name for declared in self.client.spec.inputs]
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            raise InputError(
                f"too many values, or one given twice, for the inputs {', '.join(names)}"
            )
        return dict(zip(names, args, strict=False)) | kwargs
