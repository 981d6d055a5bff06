"""Reading examples that hold `input_ids`, and padding ids as their model needs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from fastnn_client._errors import InputError
from fastnn_client._protocol.served_model import served_record
from fastnn_client.processors.base import Described, Processor
from fastnn_client.processors.cells import as_list
from fastnn_client.processors.examples import require
from fastnn_client.processors.rows import Array, as_arrays

T = TypeVar("T")
Encoder = Callable[[Sequence[Mapping[str, Any]]], list[T]]

BESIDE_IDS = ("attention_mask", "token_type_ids")


def holds_ids(example: Mapping[str, Any]) -> bool:
    """Whether it is tokenized already. An example that also has its text is read as text."""
    if example.get("input_ids") is None:
        return False
    return example.get("text") is None and example.get("tokens") is None


def by_kind(
    examples: Sequence[Mapping[str, Any]], of_ids: Encoder[T], of_text: Encoder[T]
) -> list[T]:
    """Encode the examples that hold ids with one function, and the others with another."""
    kinds = list(map(holds_ids, examples))
    if not any(kinds):
        return of_text(examples)
    texts = iter(of_text([one for one, ids in zip(examples, kinds, strict=True) if not ids]))
    tokenized = iter(of_ids([one for one, ids in zip(examples, kinds, strict=True) if ids]))
    return [next(tokenized if ids else texts) for ids in kinds]


def read_token_columns(
    examples: Sequence[Mapping[str, Any]], keys: Sequence[str]
) -> dict[str, list[Any]]:
    """`input_ids` and each of `keys` as a column of new arrays, with None where one lacks it."""
    given = as_arrays("input_ids", [require(example, "input_ids") for example in examples])
    ids = [own if own.ndim == 1 and own.dtype.kind == "i" else _one_row(own) for own in given]
    columns = {"input_ids": ids}
    for key in keys:
        values = [example.get(key) for example in examples]
        if key in columns or all(value is None for value in values):
            continue
        columns[key] = arrays = as_arrays(key, values)
        for number, (array, own) in enumerate(zip(arrays, given, strict=True)):
            if array is None:
                continue
            if array.shape == own.shape:
                if own.ndim == 2:
                    arrays[number] = array[0]
            elif key in BESIDE_IDS and array.shape != own.shape[-1:]:
                raise InputError(
                    f"it has {own.shape[-1]} tokens, but {key!r} is {list(array.shape)}"
                )
    return columns


def _one_row(ids: Array) -> Array:
    if ids.shape[:-1] not in ((), (1,)) or ids.dtype.kind not in "iu" or not ids.ndim:
        raise InputError(
            f"'input_ids' must be a list of integers, not {ids.dtype} {list(ids.shape)}"
        )
    return ids.reshape(-1)  # return_tensors gives one text a batch axis


def unpadded(examples: Sequence[Mapping[str, Any]]) -> list[dict[str, Array]]:
    """Each example's `input_ids` and any `token_type_ids`, without what its mask hides."""
    columns = read_token_columns(examples, BESIDE_IDS)
    rows = []
    for values in zip(*columns.values(), strict=True):
        row = {name: own for name, own in zip(columns, values, strict=True) if own is not None}
        mask = row.pop("attention_mask", None)
        if mask is not None and not all(mask.tolist()):
            row = {name: own[mask != 0] for name, own in row.items()}
        rows.append(row)
    return rows


def cut_before_separator(row: dict[str, Any], max_length: int) -> dict[str, Any]:
    """A long row's first tokens and its last one, of each value that has an entry for each."""
    length = len(row["input_ids"])
    kept = [*range(max_length - 1), length - 1]
    return {name: own[kept] if own.shape[:1] == (length,) else own for name, own in row.items()}


def token_cells(cells: Mapping[str, Any]) -> dict[str, Any]:
    """The ids in a file's row, and what goes with them."""
    keys = ("input_ids", *BESIDE_IDS)
    return {key: as_list(cells[key], key) for key in keys if cells.get(key) is not None}


def pad_as_model_needs(processor: Processor[Any], config: Mapping[str, Any]) -> None:
    """Set the padding with which a row's result does not depend on its batch.

    A decoder may count positions from the first column, and a decoder's classifier finds the last
    token by the config's pad id, whatever the tokenizer's is. XLNet alone reads the last column.
    """
    if "model_type" not in config:
        return
    if config.get("summary_type") != "last":
        processor.padding_side = "right"
    text_config = {**config, **(config.get("text_config") or {})}
    pad_id = text_config.get("pad_token_id")
    if isinstance(pad_id, int) and 0 <= pad_id < (text_config.get("vocab_size") or pad_id + 1):
        processor.pad_values = {**processor.pad_values, "input_ids": pad_id}
    elif "pad_token_id" in text_config and classifies_sequences(config):
        processor.max_batch_rows, processor.pad_widths = 1, ()  # it would read the padding


def served_config(client: Described) -> Mapping[str, Any]:
    """The served version's `config.json`, if any, with the class that was really exported."""
    record = served_record(client)
    return (
        {**record.config, "architectures": [record.architecture]}
        if record.architecture
        else record.config
    )


def classifies_sequences(config: Mapping[str, Any]) -> bool:
    return architecture_of(config).endswith("ForSequenceClassification")


def architecture_of(config: Mapping[str, Any]) -> str:
    return str(next(iter(config.get("architectures") or ()), ""))
