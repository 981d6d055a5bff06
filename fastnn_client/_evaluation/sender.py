"""Sends the calls of one run, to one version of the model, and measures them."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._clients.mapping import OrderedMap, most_concurrency
from fastnn_client._evaluation.dispatch import Answer, Job, send
from fastnn_client._evaluation.latency import Latencies
from fastnn_client._rules.arguments import check_count
from fastnn_client._rules.devices import hand_over
from fastnn_client._rules.pacing import Pacer
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.waiting import run_blocking
from fastnn_client._values import errors
from fastnn_client._values.errors import FastNNError, InputError

_log = logging.getLogger("fastnn_client")

_MOST_AT_FIRST = 32
_NOT_ABOUT_SIZE = (errors.InputError, errors.ModelNotFound, errors.AccessDenied, errors.Unavailable)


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
            # A lost connection or a timeout is worth another try only if we enlarged the request.
            hopeful = isinstance(error, errors.ServerError) or job.size > 1
            if not hopeful or isinstance(error, _NOT_ABOUT_SIZE) or not (halves := halve(job)):
                raise type(error)(f"{describe(job)}: {error}") from error
            self.pacer.too_large(job.size)
            for half in halves:
                try:
                    answer = run_blocking(answers.run_now(half))
                except FastNNError as again:
                    yield from recover(half, again)
                else:
                    yield half, answer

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
