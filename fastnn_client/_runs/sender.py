"""Sends the calls of one run, to one version of the model, and measures them."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

from fastnn_client import _errors as errors
from fastnn_client._binding.devices import hand_over
from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._clients.mapping import OrderedMap, most_concurrency
from fastnn_client._clients.pacing import Pacer
from fastnn_client._errors import FastNNError, InputError
from fastnn_client._protocol.arguments import check_count
from fastnn_client._runs.dispatch import Answer, Job, send
from fastnn_client._runs.latency import Latencies
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.waiting import run_blocking

_log = logging.getLogger("fastnn_client")

_MOST_AT_FIRST = 32
_NOT_ABOUT_SIZE = (errors.ModelNotFound, errors.AccessDenied, errors.Unavailable)


def require_blocking(client: FastNNClient) -> None:
    """Refuse the asyncio client, whose results cannot be iterated here."""
    if hasattr(client, "__aenter__"):
        raise InputError(
            "predict and evaluate take a FastNNClient; from asyncio, run them in asyncio.to_thread"
        )


def pin_version(client: FastNNClient) -> str:
    """The version that the client names, or else the one that the server would choose now."""
    return run_blocking(client._blocking_session().pin_version(Deadline(client._call({}).timeout)))


class Sender:
    """Keeps as many calls in flight as its pacer says, and gives their answers in order.

    Args:
        client: The model's client.
        version: The version that answers.
        concurrency: The user's choice, if any.
        outputs: The outputs to ask for, or `None` for all.
        least: The concurrency to start from, if that is more than two for each instance.
        sized: Whether the pacer also sets the size of requests.

    Attributes:
        waited: The seconds that the caller has spent waiting for answers.
    """

    def __init__(
        self,
        client: FastNNClient,
        version: str,
        concurrency: int | None,
        outputs: Sequence[str] | None,
        *,
        least: int = 1,
        sized: bool = False,
    ) -> None:
        self.client, self.latencies, self.waited = client, Latencies(), 0.0
        self._given = None if concurrency is None else check_count("concurrency", concurrency, 1)
        self._stopped = False
        self.session = client._blocking_session()
        call = client._call({"outputs": outputs})
        self.version = version
        self.call = call._replace(version=self.version)
        # For each instance, one request runs and one waits. Triton's dynamic batcher cannot join
        # a third of another length, and spins while it holds one.
        replicas = 1 if isinstance(client.url, str) else len(client.url)
        first = min(max(2 * client.spec.instances * replicas, least), _MOST_AT_FIRST)
        most = most_concurrency(self.session, client.spec)
        self.pacer = Pacer(self._given or first, self._given or most, call.timeout, sized)

    def stop(self) -> None:
        """End `send` without waiting for the calls in flight."""
        self._stopped = True

    def send(
        self,
        jobs: Iterable[Job],
        describe: Callable[[Job], str],
        halve: Callable[[Job], Sequence[Job]] = lambda job: (),
    ) -> Generator[tuple[Job, Answer], None, None]:
        """Each job with its answer.

        Args:
            jobs: What to send.
            describe: Says which examples a failed job held.
            halve: Gives a failed job's rows as smaller jobs, if there can be any.
        """
        answers = OrderedMap(
            self.session,
            send,
            jobs,
            keep=lambda job: job,
            noun=None,
            call=self.call,
            concurrency=self._given,
            weigh=lambda job, answer: answer.load,
            pacer=self.pacer,
        )

        def recover(job: Job, error: FastNNError) -> Iterator[tuple[Job, Answer]]:
            if not _may_be_too_large(job, error) or not (pieces := list(halve(job))):
                raise type(error)(f"{describe(job)}: {error}") from error
            if job.size > self.pacer.scale / 2:
                self.pacer.too_large(job.size)
            # Each try at a silent server takes a whole timeout, so there is only one more.
            most = 1 if _went_unanswered(error) else self.pacer.scale
            while pieces:
                piece = pieces.pop(0)
                if piece.size > most and (halves := halve(piece)):
                    pieces[:0] = halves
                    continue
                try:
                    answer = run_blocking(answers.run_now(piece))
                except FastNNError as again:
                    yield from recover(piece, again)
                else:
                    yield piece, answer

        warned = False
        try:
            while not self._stopped:
                try:
                    if (answer := run_blocking(answers.next())) is None:
                        return
                    done = [(answers.item, answer)]
                except FastNNError as error:
                    if (failed := answers.item) is None:  # the source's fault, and no request's
                        raise
                    done = list(recover(failed, error))
                    if not warned:
                        warned = True
                        _log.warning(
                            "a request of %d rows failed, so the run goes on with smaller ones: %s",
                            len(failed.rows),
                            error,
                        )
                self.waited = answers.waited
                for job, answer in done:
                    self.latencies.add(answer.seconds, job.row_count)
                    if job.sent_as == "request":
                        hand_over(answer.outputs)
                    yield job, answer
        finally:
            answers.close()


def _went_unanswered(error: FastNNError) -> bool:
    """A timeout, ours or a gateway's, or a connection that broke under the request."""
    if isinstance(error, errors.Unavailable):
        return error.may_have_run
    return isinstance(error, errors.TransportError) and not isinstance(error, errors.ConnectError)


def _may_be_too_large(job: Job, error: FastNNError) -> bool:
    if _went_unanswered(error):
        return job.size > 1
    return isinstance(error, errors.ServerError) and not isinstance(error, _NOT_ABOUT_SIZE)
