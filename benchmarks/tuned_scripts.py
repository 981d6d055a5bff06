"""What an expert writes with tritonclient: sorted texts, large batches, 8 calls in flight."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.clients import ByHand

_IN_FLIGHT = 8
_LONGEST_ANSWER = 30
_INPUTS = ("input_ids", "attention_mask")


def replies(hand: ByHand, batches: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    """Each batch's note with its outputs, in order."""
    waiting: deque[tuple[Any, Future[Any]]] = deque()

    def settle(future: Future[Any], result: Any, error: Exception | None) -> None:
        future.set_exception(error) if error else future.set_result(result)

    def oldest() -> tuple[Any, Any]:
        note, future = waiting.popleft()
        return note, [future.result().as_numpy(name) for name in hand.names]

    for note, batch in batches:
        waiting.append((note, Future()))
        hand.client.async_infer(hand.model, hand.inputs(batch), partial(settle, waiting[-1][1]))
        if len(waiting) == _IN_FLIGHT:
            yield oldest()
    while waiting:
        yield oldest()


def _tokenized(
    tokenizer: Any, texts: Sequence[Any], rows: int, *, offsets: bool = False
) -> Iterator[tuple[Any, Any]]:
    """Texts or pairs by length, through the tokenizer's own batch function and padding."""
    backend = tokenizer.backend_tokenizer
    backend.enable_truncation(512)
    backend.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    encode = backend.encode_batch if offsets else backend.encode_batch_fast
    lengths = [len(own) if isinstance(own, str) else len(own[1]) for own in texts]
    order = np.argsort(lengths, kind="stable").tolist()
    for start in range(0, len(order), rows):
        own = order[start : start + rows]
        encodings = encode([texts[i] for i in own])
        ids = np.array([one.ids for one in encodings], np.int64)
        mask = (ids != tokenizer.pad_token_id).astype(np.int64)
        yield (own, encodings), dict(zip(_INPUTS, (ids, mask), strict=True))


def _softmax(logits: Any) -> Any:
    raised = np.exp(logits - logits.max(-1, keepdims=True))
    return raised / raised.sum(-1, keepdims=True)


def classify(hand: ByHand, tokenizer: Any, texts: Sequence[str]) -> Any:
    scores = np.empty((len(texts), 2), np.float32)
    for (own, _), (logits,) in replies(hand, _tokenized(tokenizer, texts, 256)):
        scores[own] = _softmax(logits)
    return scores.argmax(1)


def embed(hand: ByHand, tokenizer: Any, texts: Sequence[str]) -> Any:
    vectors = np.empty((len(texts), 384), np.float32)
    for (own, _), (pooled,) in replies(hand, _tokenized(tokenizer, texts, 256)):
        vectors[own] = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
    return vectors


def tag(hand: ByHand, tokenizer: Any, texts: Sequence[str]) -> list[list[tuple[Any, ...]]]:
    """The entities of each text, from the tags O, B and I of each word's first token."""
    found: list[Any] = [None] * len(texts)
    for (own, encodings), (logits,) in replies(
        hand, _tokenized(tokenizer, texts, 256, offsets=True)
    ):
        tags, scores = logits.argmax(-1).tolist(), _softmax(logits).max(-1).tolist()
        for index, encoding, *row in zip(own, encodings, tags, scores, strict=True):
            spans: list[list[Any]] = []
            previous, inside = None, False
            for word, (start, end), kind, score in zip(
                encoding.word_ids, encoding.offsets, *row, strict=True
            ):
                if word is None:
                    continue
                if word != previous:
                    if kind == 1 or (kind == 2 and not inside):
                        spans.append([start, end, []])
                    inside = kind > 0
                    if inside:
                        spans[-1][2].append(score)
                if inside:
                    spans[-1][1] = end
                previous = word
            found[index] = [(texts[index][a:b], a, b, sum(s) / len(s)) for a, b, s in spans]
    return found


def answer(hand: ByHand, tokenizer: Any, pairs: Sequence[tuple[str, str]]) -> list[tuple[Any, ...]]:
    """Each answer's text and best logit. The contexts fit one window, so it makes no others."""
    found: list[Any] = [None] * len(pairs)
    for (own, encodings), (starts, ends) in replies(
        hand, _tokenized(tokenizer, pairs, 64, offsets=True)
    ):
        for index, encoding, start, end in zip(own, encodings, starts, ends, strict=True):
            owners = encoding.sequence_ids
            first = owners.index(1)
            last = first + owners.count(1)
            following = np.concatenate(
                [end[first:last], np.full(_LONGEST_ANSWER - 1, -np.inf, "f4")]
            )
            sums = start[first:last, None] + sliding_window_view(following, _LONGEST_ANSWER)
            row, more = divmod(int(sums.argmax()), _LONGEST_ANSWER)
            begin, stop = (encoding.token_to_chars(first + row + n) for n in (0, more))
            found[index] = pairs[index][1][begin[0] : stop[1]], float(sums[row, more])
    return found


def classify_images(hand: ByHand, image_processor: Any, paths: Sequence[str]) -> Any:
    from PIL import Image

    def pixels(path: str) -> Any:
        with Image.open(path) as image:
            return image_processor(image.convert("RGB"), return_tensors="np")["pixel_values"][0]

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        batches = (
            (None, {"pixel_values": np.stack(list(threads.map(pixels, paths[start : start + 16])))})
            for start in range(0, len(paths), 16)
        )
        scores = [_softmax(logits) for _, (logits,) in replies(hand, batches)]
    return np.concatenate(scores).argmax(1)


def accuracy(hand: ByHand, tokenizer: Any, dataset: Any) -> float:
    from torch.utils.data import DataLoader
    from transformers import DataCollatorWithPadding

    collate = DataCollatorWithPadding(tokenizer, return_tensors="np")
    loader = DataLoader(dataset, batch_size=256, collate_fn=collate)
    batches = ((batch["labels"], {name: batch[name] for name in _INPUTS}) for batch in loader)
    right = sum(int((out.argmax(1) == labels).sum()) for labels, (out,) in replies(hand, batches))
    return 100 * right / len(dataset)
