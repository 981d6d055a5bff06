"""How a processor's rows become one request, stream or sequence."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from fastnn_client._clients.generations import complete, speak_whole
from fastnn_client._clients.pacing import Load
from fastnn_client._clients.send import request
from fastnn_client._clients.sequences import run_sequence
from fastnn_client._clients.session import Session
from fastnn_client._protocol.call_options import Call
from fastnn_client._runs.batching import nbytes
from fastnn_client._transports.deadline import Deadline
from fastnn_client.processors.base import Processor
from fastnn_client.processors.examples import LABEL_KEYS
from fastnn_client.processors.rows import Row


class Job(NamedTuple):
    """A call that is ready to be sent.

    Attributes:
        sent_as: The kind of call, as in `Processor.sent_as`.
        payload: A batch, the keywords of a stream, or the batches of a sequence.
        rows: The rows in it, where a processor made it.
        note: What the caller needs beside the answer.
        size: As in `Load`.
        could_grow: As in `Load`.
    """

    sent_as: str
    payload: Any
    rows: Sequence[Row] = ()
    note: Any = None
    size: float = 0.0
    could_grow: bool = False

    @property
    def row_count(self) -> int:
        return len(self.rows) or self.note.rows


class Answer(NamedTuple):
    """What came back: a mapping of outputs, or for a sequence one for each step."""

    outputs: Any
    seconds: float
    load: Load


def prepare(processor: Processor[Any], rows: Sequence[Row], exact_rows: int = 0) -> Job:
    """One call for these rows. A stream takes one row, and a sequence those of one example."""

    def collate(own: Sequence[Row]) -> Any:
        # A model with a fixed number of rows gets the last one repeated.
        batch = processor.collate([*own, *[own[-1]] * (exact_rows - len(own))])
        for key in LABEL_KEYS:
            batch.pop(key, None)
        return batch

    if processor.sent_as == "request":
        return Job("request", collate(rows), rows)
    if processor.sent_as == "sequence":
        return Job("sequence", [collate([row]) for row in rows], rows)
    (row,) = rows
    return Job(processor.sent_as, row, rows)


async def send(
    session: Session,
    job: Job,
    call: Call,
    deadline: Deadline,
    on_piece: Callable[[Any], object] = lambda piece: None,
) -> Answer:
    began = perf_counter()
    outputs: Any
    options: Any
    if job.sent_as == "request":
        outputs = await request(session, job.payload, call, deadline)
        work = sum(row.length for row in job.rows) or len(job.rows) or 1
        held = nbytes(job.payload) + nbytes(outputs)
        load = Load(work, outputs.request_seconds, held, job.size, job.could_grow)
    elif job.sent_as == "sequence":
        outputs = await run_sequence(session, job.payload, call, deadline)
        load = Load(len(outputs), (perf_counter() - began) / len(outputs))
    elif job.sent_as == "generate":
        options = dict(job.payload)
        done = await complete(session, options.pop("prompt"), options, call, deadline, on_piece)
        outputs, load = vars(done), Load(len(done.text) + 1, done.time_to_first_piece or 0.0)
    else:
        options = dict(job.payload)
        text = options.pop("text")
        chunks, first = await speak_whole(session, text, options, call, deadline, on_piece)
        outputs = {"chunks": chunks, "time_to_first_piece": first}
        load = Load(len(text) + 1, first or 0.0, sum(chunk.samples.nbytes for chunk in chunks))
    return Answer(outputs, perf_counter() - began, load)
