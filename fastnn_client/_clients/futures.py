"""Requests in the background, as futures that can be cancelled while they run."""

import logging
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from contextvars import copy_context

from fastnn_client._binding.devices import hand_over
from fastnn_client._protocol.outputs import Outputs
from fastnn_client._transports.deadline import Cancellation

Callback = Callable[[Outputs | None, BaseException | None], object]

_log = logging.getLogger("fastnn_client")


class _OutputsFuture(Future[Outputs]):
    def result(self, timeout: float | None = None) -> Outputs:
        return hand_over(super().result(timeout))


def start_future(
    threads: Executor,
    work: Callable[[], Outputs],
    cancellation: Cancellation,
    callback: Callback | None,
) -> Future[Outputs]:
    # It stays pending until the answer is in, as a future marked running refuses cancel().
    future = _OutputsFuture()

    def stop_if_cancelled(done: Future[Outputs]) -> None:
        if done.cancelled():
            cancellation.cancel()
            notify(callback, None, CancelledError())

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            if future.set_running_or_notify_cancel():
                notify(callback, None, error)
                future.set_exception(error)
        else:
            if future.set_running_or_notify_cancel():
                notify(callback, result, None)  # first, so that it has run when result() returns
                future.set_result(result)

    future.add_done_callback(stop_if_cancelled)
    threads.submit(copy_context().run, run)
    return future


def notify(callback: Callback | None, result: Outputs | None, error: BaseException | None) -> None:
    if callback is not None:
        try:
            callback(result, error)
        except BaseException:  # even sys.exit() must not leave the future unresolved
            _log.exception("the callback of submit() raised")
