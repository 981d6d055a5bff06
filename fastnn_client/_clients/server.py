"""The server as a whole: health, models and statistics."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from fastnn_client._clients.session import Session
from fastnn_client._errors import (
    FastNNError,
    ModelNotFound,
    RequestTimeout,
    TransportError,
    Unavailable,
)
from fastnn_client._protocol.arguments import Headers, check_model_name
from fastnn_client._protocol.messages import Query
from fastnn_client._transports.deadline import CONNECT_SECONDS, Deadline
from fastnn_client._transports.waiting import run_blocking

_POLL_SECONDS = 0.1


class AsyncServer:
    """`Server`, with every method a coroutine."""

    def __init__(self, session: Callable[[], Session]) -> None:
        self._session = session

    async def is_live(self) -> bool:
        return await self._why_not(Query("ServerLive"), self._deadline()) is None

    async def is_ready(self, model: str | None = None) -> bool:
        return await self._why_not(self._readiness(model), self._deadline()) is None

    async def wait_until_ready(
        self, model: str | None = None, timeout: float | None = None, *, headers: Headers = None
    ) -> None:
        query, deadline = self._readiness(model), self._deadline(timeout, headers)
        while (reason := await self._why_not(query, deadline)) is not None:
            if deadline.ends - monotonic() <= _POLL_SECONDS:
                what = "the server" if model is None else f"model {model!r}"
                raise RequestTimeout(
                    f"{what} was not ready within {deadline.seconds:g} s: {reason}"
                )
            await self._session().io.sleep(_POLL_SECONDS, None)

    async def models(self) -> list[dict[str, str]]:
        found = await self._ask_each(Query("RepositoryIndex"), self._deadline(), skip_dead=True)
        keys = ("name", "version", "state", "reason")
        rows = {tuple(str(m.get(key, "")) for key in keys) for one in found for m in one["models"]}
        return [dict(zip(keys, row, strict=True)) for row in sorted(rows)]

    async def load(
        self, model: str, timeout: float | None = None, *, headers: Headers = None
    ) -> None:
        query = Query("RepositoryModelLoad", {"model_name": check_model_name(model)})
        try:
            await self._ask_each(query, self._deadline(timeout, headers), skip_dead=False)
        finally:
            for replica in self._session().replicas.members:
                replica.doubt()

    async def unload(self, model: str) -> None:
        query = Query("RepositoryModelUnload", {"model_name": check_model_name(model)})
        await self._ask_each(query, self._deadline(), skip_dead=False)

    async def statistics(
        self, model: str | None = None, timeout: float | None = None, *, headers: Headers = None
    ) -> list[dict[str, Any]]:
        name = self._session().settings.model_name if model is None else check_model_name(model)
        query = Query("ModelStatistics", {"name": name})
        found = await self._ask_each(query, self._deadline(timeout, headers), skip_dead=True)
        return [entry for one in found for entry in one.get("model_stats", ())]

    def _deadline(self, timeout: float | None = None, headers: Headers = None) -> Deadline:
        session = self._session()
        session.check_open()
        return Deadline.of(
            session.settings.call.with_options({"timeout": timeout, "headers": headers})
        )

    def _readiness(self, model: str | None) -> Query:
        if model is None:
            return Query("ServerReady")
        return Query("ModelReady", {"name": check_model_name(model)})

    async def _why_not(self, query: Query, deadline: Deadline) -> str | None:
        """Why no replica says yes, or `None` if one does."""
        reason = "it says that it is not"
        for replica in self._session().replicas.members:
            try:
                answer = await replica.ask(query, deadline.within(CONNECT_SECONDS))
            except (TransportError, Unavailable, ModelNotFound) as error:
                reason = str(error)
            else:
                if any(answer.plain.values()):
                    return None
        return reason

    async def _ask_each(
        self, query: Query, deadline: Deadline, *, skip_dead: bool
    ) -> list[dict[str, Any]]:
        members = self._session().replicas.members
        answers: list[dict[str, Any]] = []
        errors: list[FastNNError] = []
        for replica in members:
            step = deadline.within(CONNECT_SECONDS) if skip_dead and len(members) > 1 else deadline
            try:
                answers.append((await replica.ask(query, step)).plain)
            except TransportError as error:
                errors.append(error)
        if errors and not (skip_dead and answers):
            raise errors[0]
        return answers


class Server:
    """The server behind a client, as `client.server`. Nothing here is retried."""

    def __init__(self, session: Callable[[], Session]) -> None:
        self._server = AsyncServer(session)

    def is_live(self) -> bool:
        """Whether the server, or any replica, answers."""
        return run_blocking(self._server.is_live())

    def is_ready(self, model: str | None = None) -> bool:
        """Whether the server, or the named model, takes requests on any replica."""
        return run_blocking(self._server.is_ready(model))

    def wait_until_ready(
        self, model: str | None = None, timeout: float | None = None, *, headers: Headers = None
    ) -> None:
        """Wait until `is_ready`, also for a server not yet up, or raise `RequestTimeout`."""
        run_blocking(self._server.wait_until_ready(model, timeout, headers=headers))

    def models(self) -> list[dict[str, str]]:
        """The `name`, `version`, `state` and `reason` of each model in the repository."""
        return run_blocking(self._server.models())

    def load(self, model: str, timeout: float | None = None, *, headers: Headers = None) -> None:
        """Load or reload a model on every replica. The server must allow explicit control."""
        run_blocking(self._server.load(model, timeout, headers=headers))

    def unload(self, model: str) -> None:
        """Unload a model on every replica."""
        run_blocking(self._server.unload(model))

    def statistics(
        self, model: str | None = None, timeout: float | None = None, *, headers: Headers = None
    ) -> list[dict[str, Any]]:
        """Triton's statistics for a model, by default the client's: one per version and replica."""
        return run_blocking(self._server.statistics(model, timeout, headers=headers))
