"""The optional hooks by which a processor's examples come from files, and its results go there."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, ClassVar, Generic

from fastnn_client import InputError
from fastnn_client.processors.file_columns import CellReader, FileColumns
from fastnn_client.processors.scoring import ResultT


@dataclass(frozen=True)
class Attachment:
    """A field of a prediction that is saved as a file of its own. The line holds its path."""

    suffix: str
    content: bytes


class FileHooks(Generic[ResultT]):
    """What the readers and writers of files ask a processor. Every `Processor` has these.

    Attributes:
        file_columns: The columns that `read_row` takes. With `None`, an example is a file's
            whole row, by column name.
        shown_options: The options whose texts reports and predictions may show. Any other text
            could be a secret, and is hidden.
    """

    file_columns: ClassVar[FileColumns | None] = None
    shown_options: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        """An example from a file's cells, by the roles in `file_columns`.

        `label` is among them only where the row has one that is wanted.
        """
        return dict(cells)

    def prediction_fields(self, example: Any, result: ResultT) -> dict[str, Any]:
        """The keys of the example's line in a file of predictions, after its id or source."""
        if isinstance(result, Mapping):
            return dict(result)
        if is_dataclass(result):
            return {field.name: getattr(result, field.name) for field in fields(result)}
        return {"prediction": result}

    def read_prediction(self, example: Any, fields: Mapping[str, Any]) -> ResultT:
        """A result that can be scored, from the fields of a line that `fastnn predict` wrote."""
        raise InputError(
            "a line of `fastnn predict` does not hold all that scoring needs; write the file with "
            "`fastnn eval --predictions`"
        )

    def prediction_array(self, result: ResultT) -> Any:
        """The result's row in a `.npy` file."""
        if not hasattr(result, "__array__"):
            raise InputError(f"a {type(result).__name__} is no array, so it cannot go in a .npy")
        return result
