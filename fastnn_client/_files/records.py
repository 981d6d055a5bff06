"""Turns the cells of one row or record into the example that a processor takes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from fastnn_client._errors import InputError
from fastnn_client._files.column_kinds import FLAGS, Column
from fastnn_client._files.columns import Roles, name_key, position
from fastnn_client._files.lines import look_ahead
from fastnn_client._files.options import ReadOptions, column_flag, errors_at
from fastnn_client.processors.cells import Blank, exact_text, fold, shown
from fastnn_client.processors.examples import Place
from fastnn_client.processors.file_columns import CellReader, DoubtedPlace

Example = dict[str, Any]
Record = tuple[str, Any]  # its source, and its fields by name


def read_records(records: Iterable[Record], options: ReadOptions) -> Iterator[Example]:
    """Build examples from mappings, each given with its source. Their fields may differ."""
    head, records = look_ahead(records)
    first = [record for _, record in head if isinstance(record, dict)]
    column = lru_cache(1024)(lambda name: Column(record.get(name) for record in first))
    # Some programs leave an empty field out, so one that the user named may be missing.
    asked = set(map(name_key, [*options.columns.values(), *options.keep]))
    named = {name for name in set().union(*first) if name_key(name) in asked}
    reader = options.cell_reader()

    @lru_cache(maxsize=64)
    def builder(own: tuple[str, ...]) -> tuple[ExampleBuilder, list[None]]:
        absent = sorted(name for name in named if name_key(name) not in map(name_key, own))
        names = [*own, *absent]
        roles = Roles(names, options).find_by_name(lambda at: column(names[at]))
        return ExampleBuilder(roles, options, reader), [None] * len(absent)

    for source, record in records:
        fields = {options.wanted.main: record} if isinstance(record, str) else record
        try:
            if not isinstance(fields, dict):
                raise InputError(f"expected an object with named fields, not {shown(record)}")
            build, missing = builder(tuple(fields))
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        yield build([*fields.values(), *missing], source)


class ExampleBuilder:
    """Decides once what is the same for every row, and is then called for each."""

    def __init__(self, roles: Roles, options: ReadOptions, reader: CellReader) -> None:
        self._roles, self._options, self._reader = roles, options, reader
        self.kept = roles.kept
        wanted, self._places, self._flags = options.wanted, dict(roles.places), roles.flags
        if options.labels is False and not options.any_columns:
            self._places.pop("label", None)
            self._flags = []
        texts = {"text", "text_pair"} if wanted.empty_text_counts else set()
        self._may_be_empty = sorted(texts & self._places.keys())
        inputs = {at for role, at in self._places.items() if role in wanted.inputs}
        every = set(range(len(roles.names)))
        # The places of the cells that stay as the file has them, and of all that the model needs.
        self.exact = set() if not wanted.keep_spaces else every if wanted.whole_row else inputs
        self.used = every if wanted.whole_row else {*self._places.values(), *self._flags}
        self._as_given = every if reader.typed else self.exact
        self._names = _row_keys(roles.names, options, reader.typed) if wanted.whole_row else []

    def __call__(self, cells: Sequence[Any], source: str) -> Example:
        try:
            read = self._from_whole_row if self._options.any_columns else self._from_roles
            example = read(cells, self._place(cells, source))
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        if self.kept:
            example["kept"] = {name: cells[at] for name, at in self.kept.items()}
        return example

    def _place(self, cells: Sequence[Any], source: str) -> Place:
        """Refuse to leave a text out. Only the processor knows if it uses the rest of a row."""
        roles, wanted = self._roles, self._options.wanted
        doubts = {"label": roles.label_doubt} if roles.label_doubt else {}
        for at, is_input in roles.left_out.items():
            if is_input(cells[at]) and cells[at] != cells[main := roles.places[wanted.main]]:
                problem = f"both {roles.names[main]!r} and {roles.names[at]!r} hold text"
                problem += f", so name the one to read with {column_flag(wanted.main)}"
                if "text_pair" in wanted.inputs:
                    problem += ", and for a pair the other with --text-pair-column"
                if not wanted.whole_row:
                    raise InputError(problem)
                doubts[wanted.main] = problem
        return DoubtedPlace(source, doubts) if doubts else Place(source)

    def _whole_row(self, cells: Sequence[Any]) -> Example:
        row = dict(zip(self._names, cells, strict=False))
        unnamed = range(len(self._names), len(cells))
        return row | {str(at + 1): cells[at] for at in unnamed if cells[at].strip()}

    def _from_whole_row(self, cells: Sequence[Any], source: Place) -> Example:
        row = self._whole_row(cells) | {role: cells[at] for role, at in self._places.items()}
        if self._reader.label_map and "label" in row:
            row["label"] = self._reader.label_map.get(fold(str(row["label"])), row["label"])
        example = self._options.processor.read_row(row, self._reader)
        return {"row_source" if "source" in example else "source": source, **example}

    def _from_roles(self, cells: Sequence[Any], source: Place) -> Example:
        options, wanted, as_given = self._options, self._options.wanted, self._as_given
        values = {
            role: cells[at] if at in as_given else cells[at].strip()
            for role, at in self._places.items()
        }
        example: Example = {"source": source}
        if (name := values.pop("id", None)) is not None and str(name).strip():
            example["id"] = read_id(name if isinstance(name, (int, float)) else str(name))
        if self._flags:
            values["label"] = self._flagged(cells)
        label = values.get("label")
        if unlabelled := label is None or (label == "" and not wanted.empty_label_counts):
            values.pop("label", None)
        for role in self._may_be_empty if unlabelled and not options.needs_label else ():
            if (text := values[role]) is None or (isinstance(text, str) and not text.strip()):
                values[role] = Blank(text or "")
                options.note(f"the {role} is empty, and is sent as it is", source=source)
        if wanted.whole_row:
            values["row"] = self._whole_row(cells)
        example.update(options.processor.read_row(values, self._reader))
        if options.needs_label and unlabelled:
            advice = ", or write [] where no label applies" * wanted.has_classes
            raise InputError(f"the {wanted.label_role} is empty; fill it in{advice}")
        return example

    def _flagged(self, cells: Sequence[Any]) -> list[str] | None:
        """The names of the label's columns that are 1."""
        flags = {at: FLAGS.get(fold(str(cells[at]))) for at in self._flags}
        if not (bad := [at for at in flags if flags[at] is None]):
            return [self._roles.names[at] for at in flags if flags[at]]
        if self._options.needs_label or self._options.label_columns:
            name, cell = self._roles.names[bad[0]], cells[bad[0]]
            raise InputError(f"the label's column {name!r} should be 0 or 1, not {shown(cell)}")
        return None


def _row_keys(names: Sequence[str], options: ReadOptions, typed: bool) -> list[str]:
    """The keys of a whole row. Those of a table end at the last column that has a name."""
    if not typed:
        names = names[: max((at + 1 for at, name in enumerate(names) if name), default=1)]
    keys = [name or str(at + 1) * (names.count("") > 1) for at, name in enumerate(names)]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise options.error(f"several columns are called {twice[0]!r}")
    return keys


def with_kept(example: Example, options: ReadOptions) -> Example:
    """For a format without columns, `keep` chooses among the example's own fields."""
    if options.keep:
        names, values = list(example), list(example.values())
        with errors_at(example["source"]):
            example["kept"] = {key: values[position(names, key, "--keep")] for key in options.keep}
    return example


def read_id(value: object) -> int | str:
    if isinstance(value, float) and value.is_integer():  # as pandas writes a column with gaps
        return int(value)
    return value if isinstance(value, int) else exact_text(value, "id")
