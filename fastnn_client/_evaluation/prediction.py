"""Results for examples."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from torch.utils.data import Dataset

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._evaluation.pipeline import Pipeline
from fastnn_client._evaluation.progress import progress_bar
from fastnn_client.processors._shared.base import Processor, ResultT
from fastnn_client.processors._shared.loading import count, iterate


def iter_predictions(
    client: FastNNClient,
    examples: Iterable[Any] | Dataset[Any],
    processor: Processor[ResultT],
    *,
    concurrency: int | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Generator[tuple[Any, ResultT], None, None]:
    """As `predict`, but lazy: each example with its result, in order and in bounded memory.

    A bad example raises after the results of all those before it.
    """
    pipeline = Pipeline(client, processor, concurrency=concurrency, batch_tokens=batch_tokens)
    examples = processor.as_examples(examples)
    with (
        progress_bar("Predicting", count(examples), progress) as advance,
        closing(pipeline.run(enumerate(iterate(examples)), advance)) as items,
    ):
        for item in items:
            yield item.example, item.result


def predict(
    client: FastNNClient,
    examples: Iterable[Any] | Dataset[Any],
    processor: Processor[ResultT],
    *,
    concurrency: int | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> list[ResultT]:
    """Run examples through a served model.

    Args:
        client: The model's client.
        examples: Any iterable or dataset of what the processor takes.
        processor: Turns examples into batches, and outputs into results.
        concurrency: How many requests are in flight. Left out, it follows the model's config.
        batch_tokens: The most tokens in a request. Left out, the processor's, which suits a CPU.
        progress: Show a progress bar on stderr.

    Returns:
        One result for each example, in the examples' order.
    """
    pairs = iter_predictions(
        client,
        examples,
        processor,
        concurrency=concurrency,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    return [result for _, result in pairs]
