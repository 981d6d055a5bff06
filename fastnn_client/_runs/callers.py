"""The kinds of call that carry a processor's rows: requests, sequences and streams."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from fastnn_client._binding.devices import hand_over
from fastnn_client._clients.generations import complete, speak_whole
from fastnn_client._clients.pacing import Load
from fastnn_client._clients.send import request
from fastnn_client._clients.sequences import run_sequence
from fastnn_client._clients.session import Session
from fastnn_client._protocol.call_options import Call
from fastnn_client._protocol.datatypes import object_array
from fastnn_client._transports.deadline import Deadline
from fastnn_client.processors.base import Processor
from fastnn_client.processors.examples import LABEL_KEYS
from fastnn_client.processors.outputs import as_one_row
from fastnn_client.processors.rows import Row, Rows

OnPiece = Callable[[Any], object]
Reply = tuple[Mapping[str, Any], Sequence[Row]]  # outputs with a batch axis, and their rows


class Answer(NamedTuple):
    """What came back, and how long the whole call took."""

    outputs: Any
    seconds: float
    load: Load


def nbytes(values: Any) -> int:
    """The memory that the arrays, tensors and texts of a mapping or a tuple take."""
    return sum(
        len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)
        for value in (values if isinstance(values, tuple) else values.values())
    )


def _ignore(piece: Any) -> None:
    pass


class Caller:
    """Sends rows padded into a batch. Subclasses send them in other ways.

    Args:
        exact_rows: The rows in each request, where the model fixes that.

    Attributes:
        joins_examples: Whether one call takes the rows of many examples.
        splits_examples: Whether an example's rows may go in different calls.
        first_concurrency: How many calls a run starts with, at the least.
    """

    joins_examples = splits_examples = True
    first_concurrency = 1

    def __init__(self, session: Session, processor: Processor[Any], exact_rows: int = 0) -> None:
        self.session, self.processor, self._exact_rows = session, processor, exact_rows

    def prepare(self, rows: Rows) -> Any:
        """What `send` takes for these rows."""
        if (lacking := self._exact_rows - len(rows)) > 0:  # the last row is repeated
            rows = Rows(rows.columns, [*rows.chosen, *[rows.chosen[-1]] * lacking])
        batch = self.processor.collate(rows)
        for key in LABEL_KEYS:
            batch.pop(key, None)
        return batch

    async def send(
        self, payload: Any, call: Call, deadline: Deadline, on_piece: OnPiece = _ignore
    ) -> Answer:
        began = perf_counter()
        outputs, load = await self._call(payload, call, deadline, on_piece)
        return Answer(outputs, perf_counter() - began, load)

    def replies(self, payload: Any, outputs: Any, rows: Rows) -> list[Reply]:
        """The answer as the processor decodes it."""
        return [(hand_over(outputs), payload.rows)]

    def count_rows(self, rows: Rows) -> int:
        """How many rows the model got for these."""
        return len(rows)

    async def _call(
        self, payload: Any, call: Call, deadline: Deadline, on_piece: OnPiece
    ) -> tuple[Any, Load]:
        outputs = await request(self.session, payload, call, deadline)
        return outputs, Load(1, outputs.request_seconds, nbytes(payload) + nbytes(outputs))


class _WholeBatches(Caller):
    """Sends a DataLoader's batch as it is. Its one row holds it, with its size as context."""

    joins_examples, first_concurrency = False, 4

    def prepare(self, rows: Rows) -> Any:
        return rows[0]["batch"]

    def replies(self, payload: Any, outputs: Any, rows: Rows) -> list[Reply]:
        return [(_as_row(hand_over(outputs)), rows)]

    def count_rows(self, rows: Rows) -> int:
        return int(rows[0].context)


class _Sequences(Caller):
    joins_examples = splits_examples = False
    first_concurrency = 4

    def prepare(self, rows: Rows) -> Any:
        return [Caller.prepare(self, rows[step : step + 1]) for step in range(len(rows))]

    def replies(self, payload: Any, outputs: Any, rows: Rows) -> list[Reply]:
        return [(as_one_row(own), step.rows) for own, step in zip(outputs, payload, strict=True)]

    async def _call(
        self, payload: Any, call: Call, deadline: Deadline, on_piece: OnPiece
    ) -> tuple[Any, Load]:
        began = perf_counter()
        outputs = await run_sequence(self.session, payload, call, deadline)
        return outputs, Load(len(outputs), (perf_counter() - began) / len(outputs))


class _Generations(Caller):
    joins_examples, first_concurrency = False, 4

    def prepare(self, rows: Rows) -> Any:
        return rows[0]

    def replies(self, payload: Any, outputs: Any, rows: Rows) -> list[Reply]:
        return [(_as_row(outputs), rows)]

    async def _call(
        self, payload: Any, call: Call, deadline: Deadline, on_piece: OnPiece
    ) -> tuple[Any, Load]:
        options: Any = dict(payload)
        done = await complete(
            self.session, options.pop("prompt"), options, call, deadline, on_piece
        )
        return vars(done), Load(len(done.text) + 1, done.time_to_first_piece or 0.0)


class _Speeches(_Generations):
    async def _call(
        self, payload: Any, call: Call, deadline: Deadline, on_piece: OnPiece
    ) -> tuple[Any, Load]:
        options: Any = dict(payload)
        text = options.pop("text")
        chunks, first = await speak_whole(self.session, text, options, call, deadline, on_piece)
        load = Load(len(text) + 1, first or 0.0, sum(chunk.samples.nbytes for chunk in chunks))
        return {"chunks": chunks, "time_to_first_piece": first}, load


def _as_row(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: object_array([value], (1,)) for name, value in values.items()}


CALLERS: Mapping[str, type[Caller]] = {
    "request": Caller,
    "sequence": _Sequences,
    "generate": _Generations,
    "speak": _Speeches,
    "batch": _WholeBatches,
}
