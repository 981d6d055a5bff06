"""Reading and encoding a run's examples."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from time import monotonic
from typing import Any

from fastnn_client._runs.batching import Batcher, Block
from fastnn_client.processors.base import Processor
from fastnn_client.processors.examples import blame
from fastnn_client.processors.rows import Columns
from fastnn_client.processors.stages import encode_examples

_Encoded = tuple[list[tuple[Block, Columns]], Exception | None]  # up to a fault, and that fault

_CHUNKS_AHEAD = 2  # one is tokenized while the other's tokens are copied


class Source:
    """Reads and encodes examples, up to the first bad one.

    In a fast run of a built-in task, threads encode ahead, as tokenizers let go of Python's lock.
    The examples are always read in the caller's thread.

    Attributes:
        fault: The error of the bad example.
    """

    def __init__(
        self, examples: Iterable[tuple[int, Any]], processor: Processor[Any], labelled: bool
    ) -> None:
        self._remaining, self._processor, self._labelled = iter(examples), processor, labelled
        self._ahead: deque[Future[_Encoded]] = deque()
        self._threads: ThreadPoolExecutor | None = None
        self.fault: Exception | None = None
        self.has_ended = self._is_read = False

    def read_into(self, batcher: Batcher, count: int) -> None:
        """Give the batcher about so many examples."""
        began = monotonic()
        size = batcher.ahead * self._processor.side_effect_free
        while size and not self._is_read and len(self._ahead) <= _CHUNKS_AHEAD:
            self._threads = self._threads or ThreadPoolExecutor(_CHUNKS_AHEAD)
            self._ahead.append(self._threads.submit(self._encoded, *self._read(size)))
        encoded, self.fault = (
            self._ahead.popleft().result() if self._ahead else self._encoded(*self._read(count))
        )
        for block, columns in encoded:
            batcher.add(block, columns, monotonic() - began)
        self.has_ended = self.fault is not None or (self._is_read and not self._ahead)

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _read(self, count: int) -> tuple[Block, Exception | None]:
        chunk, fault = list[tuple[int, Any]](), None
        try:
            chunk.extend(islice(self._remaining, count))
        except Exception as error:  # the chunk keeps the examples before it
            fault = error
        self._is_read = len(chunk) < count
        return Block(*zip(*chunk, strict=True)), fault

    def _encoded(self, block: Block, fault: Exception | None) -> _Encoded:
        try:
            return [self._encode(block)] if block.indices else [], fault
        except Exception as error:
            fault = error
        good = []
        for index, example in zip(block.indices, block.examples, strict=True):
            try:
                with blame(example, index):
                    good.append(self._encode(Block([index], [example])))
            except Exception as error:
                return good, error
        return [], fault  # no one example is at fault

    def _encode(self, block: Block) -> tuple[Block, Columns]:
        processor = self._processor
        columns = encode_examples(processor, block.examples, block.indices)
        given = map(processor.as_example, block.examples if self._labelled else ())
        block.targets = list(map(processor.target, given))
        return block, columns
