"""Runs in worker processes and under asyncio give what a plain run gives."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from evaluation.by_hand import TOKENIZER, classifier, reviews

from fastnn_client import (
    AsyncFastNNClient,
    FastNNError,
    InputError,
    apredict,
    evaluate,
    iter_predictions,
    predict,
)
from fastnn_client.processors import Processor, TextClassificationProcessor


def own_processor():
    class Own(Processor):
        """Defined here, so that workers get it as they would one from a notebook."""

        def encode(self, example):
            if example == "die":
                os._exit(9)
            if example == "bad":
                raise InputError("no such row")
            return {"input_ids": [2, example], "attention_mask": [1, 1]}

        def decode(self, outputs, rows):
            return int(outputs[0]["logits"].argmax()), os.getpid()

    return Own()


def test_workers_give_the_same_report_and_file(plain, tmp_path):
    examples, reports, files = reviews(700), [], []
    examples[333]["label"] = "neg"
    with plain.client("right") as client:
        for workers in 1, 2:
            path = tmp_path / f"{workers}.jsonl"
            evaluate(client, examples[:50], classifier(), predictions=path)
            options = {"predictions": path, "resume": True, "workers": workers, "concurrency": 4}
            reports.append(evaluate(client, examples, classifier(), **options))
            files.append([json.loads(line) for line in path.read_text().splitlines()])
    alone, shared = reports
    assert files[0] == files[1]
    assert (shared.metrics, shared.worst_errors) == (alone.metrics, alone.worst_errors)
    assert (shared.latency.rows, shared.timing.concurrency) == (650, 4)


@pytest.mark.parametrize(
    ("fault", "message"), [("bad", "^example 300: no such row"), ("die", "worker process died")]
)
def test_what_came_before_a_workers_fault_is_kept_in_order(plain, fault, message):
    results = []
    with plain.client("right") as client, pytest.raises(FastNNError, match=message):
        results.extend(
            iter_predictions(client, [*range(300), fault, 1], own_processor(), workers=2)
        )
    assert [(n, label) for n, (label, _) in results] == [(n, n % 2) for n in range(len(results))]
    assert len(results) == 300 or fault == "die"
    workers = {process for _, (_, process) in results}
    assert os.getpid() not in workers
    assert not any(map(psutil.pid_exists, workers))


@pytest.mark.full
def test_workers_need_no_main_guard_and_end_with_their_parent(plain, tmp_path):
    script = f"""
import itertools
from evaluation.test_workers import own_processor
from fastnn_client import FastNNClient, iter_predictions
client, seen = FastNNClient({plain.server.grpc_url!r}, "right"), set()
for _, (_, process) in iter_predictions(client, itertools.count(), own_processor(), workers=2):
    if process not in seen:
        seen.add(process)
        print(process, flush=True)
"""
    (tmp_path / "script.py").write_text(script)
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as parent:
        workers = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        parent.kill()
    _, alive = psutil.wait_procs(workers, timeout=20)
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in alive)


def test_a_processor_that_cannot_travel_is_refused(plain):
    processor = own_processor()
    processor.lock = threading.Lock()
    with plain.client("right") as client, pytest.raises(InputError, match="workers=1"):
        predict(client, [1], processor, workers=2)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_apredict_gives_predicts_results_and_leaves_the_loop_free(plain, protocol):
    class Waiting(TextClassificationProcessor):
        def encode_batch(self, examples):
            ticked.clear()
            assert ticked.wait(30), "the event loop stood still"
            return super().encode_batch(examples)

    async def tick():
        while True:
            ticked.set()
            await asyncio.sleep(0.001)

    async def run():
        ticking, processor = asyncio.create_task(tick()), classifier()
        async with AsyncFastNNClient(getattr(plain.server, f"{protocol}_url"), "right") as client:
            whole = await apredict(client, texts, Waiting(TOKENIZER, labels=["neg", "pos"]))
            singles = [await apredict(client, [text], processor) for text in texts[:3]]
            together = await asyncio.gather(*(apredict(client, [t], processor) for t in texts))
            with pytest.raises(InputError, match="^example 1: "):
                await apredict(client, ["good", 3], processor)
        ticking.cancel()
        return whole, singles, together

    ticked, texts = threading.Event(), [one["text"] for one in reviews(100)]
    whole, singles, together = asyncio.run(run())
    with plain.client("right") as client:
        assert whole == predict(client, texts, classifier())
    assert together == [[result] for result in whole]
    assert singles == together[:3]
