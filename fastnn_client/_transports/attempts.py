"""A transport that gives each attempt its headers, and shows it to the user's hooks."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from fastnn_client._errors import InputError
from fastnn_client._protocol.arguments import Headers, HeaderValues, check_headers
from fastnn_client._protocol.messages import Answer, Query, Reply, Request
from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._transports.interface import Replies, Transport
from fastnn_client._transports.waiting import IOMode

Hooks = Mapping[str, Sequence[Callable[[Any], object]]]

_log = logging.getLogger("fastnn_client")


@dataclass(frozen=True, kw_only=True)
class RequestEvent:
    """An attempt that is about to be sent.

    Attributes:
        model: The model's name.
        url: The server that it goes to.
        request_id: The call's, or `None`.
        headers: Those that it is sent with. A request hook may add some. Printing shows no value.
        attempt: 1 for a call's first attempt, 2 for its first retry, and so on.
        state: A place for the hooks of this attempt to keep things in, such as a span.
    """

    model: str
    url: str
    request_id: str | None
    headers: dict[str, str]
    attempt: int
    state: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class ResponseEvent(RequestEvent):
    """An attempt that has ended. It has the fields of its `RequestEvent` too.

    Attributes:
        seconds: How long it took. For a stream, that is until its end.
        error: Why it failed, or `None`. It is a `CancelledError` if the caller gave it up.
    """

    seconds: float
    error: BaseException | None


def check_hooks(hooks: Any) -> Hooks:
    if not isinstance(hooks, Mapping) or hooks.keys() - {"request", "response"}:
        raise InputError('hooks must be a mapping with the keys "request" and "response"')
    for name, functions in hooks.items():
        if not isinstance(functions, Sequence) or not all(map(callable, functions)):
            raise InputError(f"hooks[{name!r}] must be a list of functions")
    return {name: tuple(functions) for name, functions in hooks.items() if functions}


class AttemptTransport:
    def __init__(
        self, inner: Transport, server: str, headers: Headers, hooks: Hooks, io: IOMode
    ) -> None:
        self._inner, self._server, self._io = inner, server, io
        self._headers, self._hooks = headers, hooks

    @property
    def connections_made(self) -> int:
        return self._inner.connections_made

    def infer(self, request: Request, deadline: Deadline) -> Coroutine[Any, Any, Reply]:
        if self._headers is None and request.call.headers is None and not self._hooks:
            return self._inner.infer(request, deadline)
        return self._infer(request, deadline)

    async def stream(self, request: Request, deadline: Deadline) -> Replies:
        attempt = await self._attempt(request, deadline)
        try:
            attempt.replies = await self._inner.stream(await attempt.begin(request), deadline)
        except BaseException as error:
            await attempt.end(error)
            raise
        return attempt if self._hooks else attempt.replies

    async def ask(self, query: Query, deadline: Deadline) -> Answer:
        headers = await self._current_headers(deadline.headers, deadline)
        return await self._inner.ask(query._replace(headers=headers), deadline)

    async def close(self) -> None:
        await self._inner.close()

    async def _infer(self, request: Request, deadline: Deadline) -> Reply:
        if not self._hooks:
            headers = await self._current_headers(request.call.headers, deadline)
            return await self._inner.infer(request._replace(headers=headers), deadline)
        attempt = await self._attempt(request, deadline)
        try:
            reply = await self._inner.infer(await attempt.begin(request), deadline)
        except BaseException as error:
            await attempt.end(error)
            raise
        await attempt.end(None)
        return reply

    async def _attempt(self, request: Request, deadline: Deadline) -> "_Attempt":
        call = request.call
        event = RequestEvent(
            model=request.spec.name,
            url=self._server,
            request_id=call.request_id or None,
            headers=await self._current_headers(call.headers, deadline),
            attempt=next(call.attempts) if call.attempts else 1,
        )
        return _Attempt(event, self._hooks, self._io, deadline)

    async def _current_headers(self, calls_own: Headers, deadline: Deadline) -> HeaderValues:
        current = HeaderValues()
        for headers in (self._headers, calls_own):
            if callable(headers):
                given: Any = headers()
                if inspect.isawaitable(given):
                    given = await self._io.finish(given, deadline)
                current |= check_headers(given)
            elif headers:
                current |= headers
        return current


class _Attempt:
    """One attempt as the hooks see it. For a stream it also stands in for the replies."""

    replies: Replies

    def __init__(self, event: RequestEvent, hooks: Hooks, io: IOMode, deadline: Deadline) -> None:
        self._event, self._hooks, self._io, self._deadline = event, hooks, io, deadline
        self._began: float | None = perf_counter()  # `None` once it has ended

    async def begin(self, request: Request) -> Request:
        for hook in self._hooks.get("request", ()):
            if inspect.isawaitable(result := hook(self._event)):
                await self._io.finish(result, self._deadline)
        self._began = perf_counter()
        return request._replace(headers=check_headers(self._event.headers))

    async def read(self, deadline: Deadline) -> Reply | None:
        try:
            reply = await self.replies.read(deadline)
        except BaseException as error:
            await self.end(error)
            raise
        if reply is None:
            await self.end(None)
        return reply

    def close(self) -> None:
        self.replies.close()
        self._end_without_waiting(CancelledError())

    async def end(self, error: BaseException | None) -> None:
        cancellation = self._deadline.cancellation
        if isinstance(error, asyncio.CancelledError) or (
            error and cancellation and cancellation.cancelled
        ):
            self._end_without_waiting(CancelledError())
        elif error is None or isinstance(error, Exception):
            await self._finish(self._call_hooks(error))
        else:
            self._end_without_waiting(error)

    def _end_without_waiting(self, error: BaseException) -> None:
        if results := self._call_hooks(error):
            self._io.spawn(lambda _: self._finish(results), Cancellation())

    def _call_hooks(self, error: BaseException | None) -> list[Awaitable[object]]:
        """A hook that fails must not cost the caller an answer."""
        began, self._began, results = self._began, None, []
        if began is not None:
            event = ResponseEvent(**vars(self._event), seconds=perf_counter() - began, error=error)
            for hook in self._hooks.get("response", ()):
                try:
                    results.append(hook(event))
                except Exception:
                    _log.exception("a response hook raised")
        return list(filter(inspect.isawaitable, results))

    async def _finish(self, results: list[Awaitable[object]]) -> None:
        for result in results:
            try:
                await self._io.finish(result, Deadline(self._deadline.seconds))
            except Exception:
                _log.exception("a response hook raised")
