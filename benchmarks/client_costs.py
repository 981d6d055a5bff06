"""What the client itself costs: its Python thread, its workers, and a call for one text."""

import asyncio
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import Noted, Operation, Results, race
from benchmarks.texts import sentences
from benchmarks.throughput import CHECKPOINTS, load_tokenizer, served

_THREAD_FIGURE = "thread us a text"
_SLOW_EXAMPLES = 12_000
_CALLS = 300


def _our_thread(url: str) -> Operation:
    from fastnn_client import FastNNClient, predict

    client, processor, texts = FastNNClient(url, "free"), _classifier(), sentences()
    return _timing_the_thread(lambda: predict(client, texts, processor, progress=False))


def _bare_thread(url: str) -> Operation:
    backend, texts = load_tokenizer().backend_tokenizer, sentences()

    def run() -> None:
        for start in range(0, len(texts), 512):
            ids = [one.ids for one in backend.encode_batch_fast(texts[start : start + 512])]
            np.fromiter(chain.from_iterable(ids), np.int64, sum(map(len, ids)))

    return _timing_the_thread(run)


def _timing_the_thread(work: Operation) -> Operation:
    """Counts the threads that the work starts too, as they share Python's lock."""

    def python_seconds(native: list[Path]) -> float:
        spent = (int((task / "schedstat").read_text().split()[0]) for task in native)
        return time.process_time() - sum(spent) / 1e9

    def run() -> Noted:
        ours = {str(thread.native_id) for thread in threading.enumerate()}
        native = [task for task in Path("/proc/self/task").iterdir() if task.name not in ours]
        began = python_seconds(native)
        work()
        return Noted(
            [[0]], {_THREAD_FIGURE: 1e6 * (python_seconds(native) - began) / len(sentences())}
        )

    work()  # which starts the tokenizer's own threads
    return run


def _classifier() -> Any:
    from fastnn_client.processors import TextClassificationProcessor

    return TextClassificationProcessor(load_tokenizer(), labels=["0", "1"])


def python_thread(rounds: int) -> Results:
    with served("free") as url:
        contenders = {"ours": partial(_our_thread, url), "a bare call": partial(_bare_thread, url)}
        return race(contenders, rounds=rounds, repeats=1, answer=None)


def _bound_by_python(url: str, workers: int) -> Operation:
    from fastnn_client import FastNNClient, iter_predictions
    from fastnn_client.processors import Processor

    class Hashing(Processor[int]):
        """Makes an id from each word's character pairs, in plain Python."""

        def encode(self, example: str) -> dict[str, Any]:
            ids = [0] * 32
            for place in range(len(example) * 60):
                ids[place % 32] = (ids[place % 32] * 31 + ord(example[place % len(example)])) % 997
            return {"input_ids": ids, "attention_mask": [1] * 32}

        def decode(self, outputs: Any, rows: Any) -> int:
            return int(outputs[0]["logits"].argmax())

    def run() -> Noted:
        client, texts = FastNNClient(url, "free"), sentences()[:_SLOW_EXAMPLES]
        results, began = [], 0.0
        for _, result in iter_predictions(
            client, texts, Hashing(), workers=workers, progress=False
        ):
            began = began or time.perf_counter()
            results.append(result)
        return Noted([results], {"ms after the first result": 1e3 * (time.perf_counter() - began)})

    return run


def workers(rounds: int) -> Results:
    with served("free") as url:
        counts = {"two workers": 2, "one": 1}
        contenders = {name: partial(_bound_by_python, url, count) for name, count in counts.items()}
        return race(contenders, rounds=rounds, repeats=1, answer=None)


def _one_text(url: str, model: str, way: str) -> Operation:
    from fastnn_client import AsyncFastNNClient, FastNNClient, apredict, predict
    from fastnn_client.processors import TextClassificationProcessor

    client, loop = FastNNClient(url, model), asyncio.new_event_loop()
    waiting, texts = AsyncFastNNClient(url, model), sentences()[:_CALLS]
    is_free = model == "free"
    processor: Any = (
        _classifier().for_model(client)
        if is_free
        else TextClassificationProcessor.from_client(client)
    )

    def encoded(text: str) -> Any:
        return processor.collate([processor.encode({"text": text})])

    async def by_hand(text: str) -> Any:
        batch = encoded(text)
        return processor.process_output_batch(await waiting.request(batch), batch)

    async def each(call: Any) -> list[Any]:
        return [await call(text) for text in texts]

    ways: dict[str, Any] = {
        "predict": lambda: [predict(client, [text], processor) for text in texts],
        "by hand": lambda: [
            processor.process_output_batch(client.request(b), b) for b in map(encoded, texts)
        ],
        "apredict": lambda: loop.run_until_complete(
            each(lambda t: apredict(waiting, [t], processor))
        ),
        "by hand, asyncio": lambda: loop.run_until_complete(each(by_hand)),
    }
    ways[way]()
    return lambda: [[round(result.score, 4) for (result,) in ways[way]()]]


def one_text(is_real: bool, rounds: int) -> Results:
    from fastnn_client._serving.resolve import serve_model

    def measure(url: str, model: str) -> Results:
        ways = "predict", "by hand", "apredict", "by hand, asyncio"
        contenders = {way: partial(_one_text, url, model, way) for way in ways}
        return race(contenders, rounds=rounds, repeats=1, answer=None)

    if is_real:
        with serve_model(CHECKPOINTS["BERT"]) as (server, model):
            return measure(server.grpc_url, model)
    with served("free") as url:
        return measure(url, "free")


WORKS: dict[str, Callable[[int], Results]] = {
    "python_thread": python_thread,
    "workers": workers,
    "one_text_free": partial(one_text, False),
    "one_text_cpu": partial(one_text, True),
}
