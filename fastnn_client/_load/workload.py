"""The user's examples as calls that are ready to be sent, again and again."""

import logging
import random
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice
from time import monotonic
from typing import Any, NamedTuple

from fastnn_client._errors import InputError, ServerError
from fastnn_client._load.plan import Plan
from fastnn_client._load.prompts import least_length_option
from fastnn_client._predictions.fingerprints import Fingerprints, digest
from fastnn_client._runs.callers import nbytes
from fastnn_client._runs.loop import Run
from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._transports.waiting import run_blocking
from fastnn_client.processors.dataset_rows import chunks, iterate
from fastnn_client.processors.rows import Row, Rows
from fastnn_client.processors.stages import encode_examples

_log = logging.getLogger("fastnn_client")

MOST_EXAMPLES = 10_000
_MOST_BYTES = 256 * 2**20
_ENCODING_SECONDS = 30
_ENCODED_TOGETHER = 16


class Produced(NamedTuple):
    """What the streams of one request gave."""

    tokens: int = 0
    prompt_tokens: int = 0
    audio_seconds: float = 0.0


class Workload:
    """Requests of `batch_size` examples each, in a fixed random order.

    Attributes:
        examples: How many examples were encoded.
        fingerprint: Their digest.
    """

    def __init__(self, run: Run, examples: Any, plan: Plan) -> None:
        batch_size = plan.batch_size
        self._caller, self._call, self._processor = run.caller, run.sender.call, run.processor
        self.batch_size, self.sent_as = batch_size, run.processor.sent_as
        self.timeout = self._call.timeout
        budget = run.budget
        self._most_rows = budget.exact_rows or budget.most_rows
        if self.sent_as != "request" and batch_size > 1:
            raise InputError(
                "this task sends each example as a stream, so the batch size must be 1"
            )
        if self.sent_as != "generate" and (plan.prompt_tokens or plan.answer_tokens):
            raise InputError("the lengths of prompts and answers are for text-generation only")
        if batch_size > self._most_rows:
            raise InputError(
                f"the batch size is {batch_size}, but a request to this model holds at most "
                f"{self._most_rows} rows"
            )
        encoded, self.fingerprint = self._encode(self._processor.as_examples(examples))
        self.examples = len(encoded)
        if not encoded:
            raise InputError("there are no examples to send")
        random.Random(0).shuffle(encoded)  # or a short test of a sorted file would see one end
        filled = islice(cycle(encoded), -(-len(encoded) // batch_size) * batch_size)
        batches = ([row for rows in batch for row in rows] for batch in chunks(filled, batch_size))
        requests = [self._jobs(rows) for rows in batches]
        if tokens := plan.answer_tokens:
            least = least_length_option(run.model.spec)
            least = least if least and self._takes(_of_length(requests[-1][0], 1, least)) else None
            requests = [[_of_length(job, tokens, least) for job in jobs] for jobs in requests]
        self._requests = cycle(requests)

    def send_next(self, cancellation: Cancellation, on_piece: Callable[[Any], object]) -> Produced:
        """Send one request and wait for all of its answer. Many threads may do so at once."""
        tokens, prompt_tokens, audio_seconds = 0, 0, 0.0
        for job in next(self._requests):
            deadline = Deadline(self.timeout, cancellation)
            outputs = run_blocking(self._caller.send(job, self._call, deadline, on_piece)).outputs
            if self.sent_as == "generate":
                tokens += outputs["completion_tokens"] or 0
                prompt_tokens += outputs["prompt_tokens"] or 0
            elif self.sent_as == "speak":
                audio_seconds += sum(len(c.samples) / c.sample_rate for c in outputs["chunks"])
        return Produced(tokens, prompt_tokens, audio_seconds)

    def _takes(self, job: Any) -> bool:
        """Options that go as one JSON object are not declared, so only trying one tells."""
        try:
            run_blocking(self._caller.send(job, self._call, Deadline(self.timeout)))
        except ServerError:
            return False
        return True

    def _encode(self, examples: Any) -> tuple[list[list[Row]], str]:
        encoded: list[list[Row]] = []
        fingerprint, fingerprints = Fingerprints(self._processor), ""
        held, ends = 0, monotonic() + _ENCODING_SECONDS
        for some in chunks(iterate(examples), _ENCODED_TOGETHER):
            if len(encoded) >= MOST_EXAMPLES or held > _MOST_BYTES or monotonic() > ends:
                _log.warning("the load test sends only the first %d examples", len(encoded))
                break
            columns = encode_examples(
                self._processor, some, range(len(encoded), len(encoded) + len(some))
            )
            own = [list(columns.rows_of(number)) for number in range(len(columns))]
            held += sum(nbytes(row) for rows in own for row in rows)
            encoded += own
            fingerprints += "".join(map(fingerprint, some))
        return encoded, digest(fingerprints.encode())

    def _jobs(self, rows: Sequence[Row]) -> list[Any]:
        """One call, unless a long example has more rows than a call takes."""
        most = {"request": self._most_rows, "sequence": len(rows)}.get(self.sent_as, 1)
        return [self._caller.prepare(Rows.of(own)) for own in chunks(rows, most)]


def _of_length(job: Mapping[str, Any], tokens: int, least: str | None) -> dict[str, Any]:
    """The keywords of `generate` for an answer of this length. `least` is the model's option."""
    parameters = {**(job.get("parameters") or {}), **({least: tokens} if least else {})}
    return {**job, "max_tokens": tokens, "parameters": parameters}
