"""Label text files with a served classifier, on a Ray cluster that is already running.

Ray pickles the client and the processor to its workers. Each opens its own connection, so the URL
must be one that the workers can reach. Needs `pip install "ray[data]"`.
"""

import argparse
from pathlib import Path
from typing import Any

import ray

from fastnn_client import FastNNClient, predict
from fastnn_client.processors import TextClassificationProcessor


class Labeller:
    def __init__(self, client: FastNNClient, processor: TextClassificationProcessor) -> None:
        self.client, self.processor = client, processor

    def __call__(self, columns: dict[str, Any]) -> dict[str, Any]:
        results = predict(self.client, columns["text"], self.processor, progress=False)
        return {
            **columns,
            "label": [result.label for result in results],
            "score": [result.score for result in results],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="a file or a folder, with a text on each line")
    parser.add_argument("output", type=Path, help="a folder for JSON Lines")
    parser.add_argument("--url", required=True, help="the Triton server")
    parser.add_argument("--model", required=True, help="an exported text classifier there")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    if not ray.is_initialized():
        ray.init(address="auto")
    with FastNNClient(args.url, args.model) as client:
        processor = TextClassificationProcessor.from_client(client)
        labelled = ray.data.read_text(str(args.texts.resolve())).map_batches(
            Labeller,
            fn_constructor_args=(client, processor),
            batch_size=256,
            compute=ray.data.ActorPoolStrategy(size=args.workers),
        )
        labelled.write_json(str(args.output.resolve()))


if __name__ == "__main__":
    main()
