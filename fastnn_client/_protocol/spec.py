"""What a served model takes and gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple


class Export(NamedTuple):
    """What tells two exports apart: digests of their weights, and of their tokenizer and labels."""

    weights: str = ""
    reading: str = ""


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of a model.

    Attributes:
        name: The model's name for it.
        datatype: Triton's name for its type, such as `INT64`, `FP32` or `BYTES`.
        shape: Its shape on the wire, batch axis included. A free axis is -1.
        optional: Whether a request may leave it out.
        is_shape_tensor: Whether it holds a shape, and so has no batch axis.
    """

    name: str
    datatype: str
    shape: tuple[int, ...]
    optional: bool = False
    is_shape_tensor: bool = False

    def __str__(self) -> str:
        note = ", optional" if self.optional else ""
        return f"{self.name} ({self.datatype} {list(self.shape)}{note})"


@dataclass(frozen=True)
class ModelSpec:
    """A model's description, equal over both protocols.

    Attributes:
        name: The model's name.
        versions: The versions that answered to the name, oldest first.
        platform: The backend or platform that runs it.
        inputs: Its inputs, in declared order.
        outputs: Its outputs, in declared order.
        max_batch_size: The most rows in a request: 0 for a model without batching, `None` where
            the server does not show the config.
        decoupled: Whether it may answer a request any number of times.
        stateful: Whether it, or a step of an ensemble, takes its requests in sequences.
        instances: How many requests it runs at once.
    """

    name: str
    versions: tuple[str, ...] = ()
    platform: str = ""
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    max_batch_size: int | None = 0
    decoupled: bool = False
    stateful: bool = False
    instances: int = 1
    _parameters: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    _sequence_id_type: str = field(default="UINT64", repr=False)
    _exports: Mapping[str, Export] = field(default_factory=dict, repr=False, compare=False)

    @property
    def config_known(self) -> bool:
        """Whether the server shows the config. If not, the spec holds only what metadata says."""
        return self.max_batch_size is not None

    @property
    def parameters(self) -> Mapping[str, str]:
        """The `parameters` of the model's config."""
        return MappingProxyType(dict(self._parameters))
