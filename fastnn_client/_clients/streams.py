"""The iterators that users hold. However one is left, its request is cancelled."""

import sys
from collections.abc import AsyncIterator, Iterator
from typing import Generic, Protocol, TypeVar

from typing_extensions import Self

from fastnn_client._errors import FastNNError
from fastnn_client._transports.waiting import run_blocking

Item = TypeVar("Item")
_Item_co = TypeVar("_Item_co", covariant=True)


class Source(Protocol[_Item_co]):
    async def start(self) -> None: ...

    async def next(self) -> _Item_co | None: ...

    def close(self) -> None: ...


class _Reader(Generic[Item]):
    # The exit handlers have then cancelled the request, and every module's names may be gone.
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, source: Source[Item], client: object) -> None:
        self._source = source
        self._client = client  # kept alive
        self._finished = self._abandoned = False

    def close(self) -> None:
        """Cancel the request on the server, if it still runs."""
        self._finished = True
        if not self._is_finalizing():
            self._source.close()

    __del__ = close

    async def _next(self) -> Item | None:
        if self._abandoned:
            raise FastNNError(
                "this stream was cancelled when a loop over it was left; "
                "to read one in several parts, use next()"
            )
        item = None
        try:
            if not self._finished:
                item = await self._source.next()
        finally:
            if item is None:
                self.close()
        return item


class _Loop(Generic[Item]):
    """What a `for` holds. Python drops it on `break`, even while the stream has another name."""

    def __init__(self, reader: _Reader[Item]) -> None:
        self._reader = reader
        self._has_read = False

    def __del__(self) -> None:
        if self._has_read and not self._reader._finished:
            self._reader._abandoned = True
            self._reader.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        self._has_read = True
        if (item := run_blocking(self._reader._next())) is None:
            raise StopIteration
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        self._has_read = True
        if (item := await self._reader._next()) is None:
            raise StopAsyncIteration
        return item


class Stream(_Reader[Item]):
    """An iterator that ends when the model has finished, and a context manager.

    Leaving a loop over it or its `with` block, closing it or dropping it cancels the request.
    """

    def __iter__(self) -> Iterator[Item]:
        return _Loop(self)

    def __next__(self) -> Item:
        if (item := run_blocking(self._next())) is None:
            raise StopIteration
        return item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_Reader[Item]):
    """`Stream` for `async for` and `async with`. Either of them sends the request."""

    def __aiter__(self) -> AsyncIterator[Item]:
        return _Loop(self)

    async def __anext__(self) -> Item:
        if (item := await self._next()) is None:
            raise StopAsyncIteration
        return item

    async def __aenter__(self) -> Self:
        await self._source.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def aclose(self) -> None:
        """The same as `close`, for `contextlib.aclosing`."""
        self.close()
