"""Handing values from any thread to one waiting thread or task."""

import asyncio
import contextlib
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from fastnn_client._transports.deadline import Deadline

_Item = TypeVar("_Item")


class Mailbox(Generic[_Item]):
    """It takes no lock, so that Ctrl-C or a finalizer can cut in anywhere."""

    def __init__(self) -> None:
        self._items: SimpleQueue[_Item] = SimpleQueue()
        self._wake_task: Callable[[], object] | None = None

    def put(self, item: _Item) -> None:
        self._items.put(item)
        if wake := self._wake_task:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                wake()

    async def get(self, deadline: Deadline, blocks: bool) -> _Item:
        while self._items.empty():
            seconds = deadline.remaining()
            if not blocks:
                await self._arrival(seconds)
                continue
            try:
                return self._items.get(timeout=seconds)
            except Empty:
                continue
        return self._items.get()

    async def _arrival(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        arrival = loop.create_future()
        timer = loop.call_later(seconds, _resolve, arrival)
        self._wake_task = lambda: loop.call_soon_threadsafe(_resolve, arrival)
        try:
            if self._items.empty():
                await arrival
        finally:
            self._wake_task = None
            timer.cancel()


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
