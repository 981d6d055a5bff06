"""What `as_module()` gives back. It is a file of its own, as it imports transformers."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from transformers.utils.generic import ModelOutput


@dataclass(init=False, repr=False, eq=False)  # transformers insists on a dataclass
class ModuleOutputs(ModelOutput):
    """Outputs by name, attribute or position, after the `loss` if there is one."""

    def __init__(self, values: Any = ()) -> None:
        OrderedDict.__init__(self, values)

    def __setitem__(self, name: str, value: Any) -> None:
        # The base class sets an attribute too, so an output named `values` would hide the method.
        OrderedDict.__setitem__(self, name, value)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return self.to_tuple()[key]
        return OrderedDict.__getitem__(self, key)

    def __getattr__(self, name: str) -> Any:
        if name in self or name == "loss":
            return OrderedDict.get(self, name)
        raise AttributeError(f"there is no output {name!r}: the model gives {', '.join(self)}")
