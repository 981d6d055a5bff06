"""What follows a failed attempt, for requests and streams alike: failover, retry or refresh."""

import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from fastnn_client._binding.binding import Binder
from fastnn_client._errors import (
    ConnectError,
    FastNNError,
    InputError,
    ModelChanged,
    ModelNotFound,
    TransportError,
    Unavailable,
)
from fastnn_client._protocol.call_options import Call
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.replica import Replica
from fastnn_client._transports.replicas import signature
from fastnn_client._transports.retrying import (
    is_transient,
    may_be_stale,
    never_ran,
    pause_before_retry,
    proxy_gave_up,
)

if TYPE_CHECKING:
    from fastnn_client._clients.session import Session

_log = logging.getLogger("fastnn_client")

_SECONDS_BETWEEN_WARNINGS = 10.0
_SECONDS_TO_ASK = 2.0  # for a ping or a description that decides what follows
_Result = TypeVar("_Result")


class Recovery:
    """The failures of one call so far.

    Attributes:
        avoid: The replicas that have turned it away since its last pause, and those excluded.
    """

    __slots__ = ("_excluded", "_failures", "_refreshed", "_repeatable", "_session", "avoid")

    def __init__(
        self, session: "Session", *, repeatable: bool = True, excluded: Collection[Replica] = ()
    ) -> None:
        """`repeatable` says that the call may be sent again while the model may be running it."""
        self._session, self._repeatable = session, repeatable
        self.avoid = self._excluded = excluded
        self._failures, self._refreshed = 0, False

    async def retry_or_raise(
        self,
        error: FastNNError,
        deadline: Deadline,
        replica: Replica | None = None,
        version: str = "",
    ) -> None:
        """Return when it is time for the next attempt. With no `replica`, nothing was sent."""
        session, replicas = self._session, self._session.replicas
        session.check_open(deadline)
        retry_after = error.retry_after if isinstance(error, Unavailable) else None
        if replica is not None:
            # A model, or an ensemble's later step, may call itself unavailable after it has run.
            may_go_elsewhere = never_ran(error) or isinstance(error, ModelChanged)
            if isinstance(error, ConnectError | ModelNotFound) or (
                may_go_elsewhere and session.settings.retries != 0
            ):
                self.avoid = [*self.avoid, replica]
                if replicas.ready(self.avoid):
                    _hold(replica, retry_after)
                    return
            elif not self._repeatable and not await self._found_down(replica, error, deadline):
                raise error
        if isinstance(error, ModelNotFound) and (outage := replicas.outage()) is not None:
            # The replica that is away may be the one that holds the version.
            error = Unavailable(f"{outage}; and {error}")
        # Until the model has been seen once, a failure more likely means a wrong address.
        if not is_transient(error) or not (session.was_reached or retry_after is not None):
            raise error

        if version and isinstance(error, Unavailable) and not error._is_busy:
            await self._require_not_replaced(version, deadline)
        self._failures += 1
        left = deadline.left()
        pause = pause_before_retry(self._failures, session.settings.retries, left, retry_after)
        if pause is None:
            if retry_after is not None:
                error.args = (f"{error} (asked to retry after {retry_after:.0f} s)",)
            elif self._failures > 1:
                error.args = (f"{error} (gave up after {self._failures} attempts)",)
            raise error
        if replica is not None:
            _hold(replica, retry_after)
            session.refusals += isinstance(error, Unavailable) and error._is_busy
        # A full queue is routine until it lasts; a lost connection is news at once.
        if isinstance(error, TransportError) or self._failures > 4 or pause > 1:
            self._warn(error, left)
        self.avoid = self._excluded
        await session.sleep(pause, deadline)

    async def refresh(
        self,
        stale: Binder,
        call: Call,
        deadline: Deadline,
        error: FastNNError | None,
        *,
        sent: bool,
    ) -> bool:
        """Whether to begin again, as a change of the model explains `error` or an odd reply."""
        session = self._session
        if isinstance(error, ModelChanged):
            may_help = not call.weights
        else:
            may_help = error is None or may_be_stale(error, stale.spec)
        if self._refreshed or not may_help:
            return False
        self._refreshed = True
        if session.binder is stale:
            try:
                session.learn(await session.replicas.describe(deadline.within(_SECONDS_TO_ASK)))
            except InputError:
                raise
            except FastNNError:
                return False
        new, old = (session.binder or stale).spec, stale.spec
        if signature(new) == signature(old) and new._exports == old._exports:
            return False
        self.avoid = self._excluded
        return not sent or session.settings.retries != 0

    async def _require_not_replaced(self, version: str, deadline: Deadline) -> None:
        """Triton calls a version that gave way to a newer one "not ready", for ever."""
        session, ready = self._session, None
        if not session.settings.model_version and session.replicas.outage() is None:
            with suppress(FastNNError):
                ready = await session.replicas.versions(deadline.within(_SECONDS_TO_ASK))
        if ready and version.isdecimal() and int(ready[-1]) > int(version) and version not in ready:
            raise ModelChanged(
                f"version {version} of model {session.settings.model_name!r}, with which this "
                f"began, was replaced by version {ready[-1]}"
            )

    async def _found_down(self, replica: Replica, error: FastNNError, deadline: Deadline) -> bool:
        """Whether a proxy's failure came from a server that is away, and so runs nothing."""
        if not proxy_gave_up(error) or await replica.answers_ping(deadline.within(_SECONDS_TO_ASK)):
            return False
        self._session.replicas.mark_failed(replica, error)
        return True

    def _warn(self, error: FastNNError, left: float) -> None:
        if monotonic() >= self._session.next_warning:
            self._session.next_warning = monotonic() + _SECONDS_BETWEEN_WARNINGS
            _log.warning("waiting for the server, retrying for up to %.0f s more: %s", left, error)


async def restarting(
    session: "Session",
    attempt: Callable[[], Awaitable[_Result]],
    deadline: Deadline,
    may_restart: Callable[[FastNNError], bool],
) -> _Result:
    """Begin a stream or a sequence again, where its caller has seen nothing of it yet.

    An attempt may outlast the timeout, so the time for retries runs from the first failure.
    """
    recovery, retry_window = Recovery(session), None
    while True:
        try:
            return await attempt()
        except FastNNError as error:
            if not may_restart(error):
                raise
            retry_window = retry_window or Deadline(deadline.seconds, deadline.cancellation)
            await recovery.retry_or_raise(error, retry_window)


def _hold(replica: Replica, retry_after: float | None) -> None:
    """Make the client's other requests keep to a Retry-After too."""
    if retry_after:
        replica.retry_after_ends = monotonic() + retry_after
