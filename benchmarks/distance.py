"""A loopback proxy that holds every byte back, as a long way to the server would."""

import asyncio
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection


@contextmanager
def far_away(url: str, seconds: float) -> Iterator[str]:
    """The address of the same server, `seconds` away in each direction."""
    address, _, port = url.rpartition(":")
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    proxy = spawn.Process(target=_run, args=(int(port), seconds, theirs), daemon=True)
    proxy.start()
    try:
        yield f"{address}:{ours.recv()}"
    finally:
        proxy.kill()
        proxy.join()


def _run(port: int, seconds: float, parent: Connection) -> None:
    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        while piece := await reader.read(2**20):
            loop.call_later(seconds, writer.write, piece)
        loop.call_later(seconds, writer.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        both = forward(reader, far_writer), forward(far_reader, writer)
        await asyncio.gather(*both, return_exceptions=True)

    async def serve() -> None:
        server = await asyncio.start_server(connect, "127.0.0.1", 0)
        parent.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(serve())
