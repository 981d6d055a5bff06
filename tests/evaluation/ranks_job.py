"""What each rank runs under torchrun. It writes what it saw to FOLDER/RANK.json."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from fastnn_client import FastNNClient, FastNNError, evaluate
from fastnn_client.processors import Processor

SIZE = 601  # odd, and more than one exchange between the ranks
ROWS = torch.randn(SIZE, 4, generator=torch.Generator().manual_seed(0))
DATASET = TensorDataset(ROWS, torch.arange(SIZE) % 3)
EXAMPLES = [{"row": row, "label": i % 3} for i, row in enumerate(ROWS)]


class Rows(Processor):
    encoded = 0

    def encode(self, example):
        Rows.encoded += 1
        return {"input": example["row"]}

    def decode(self, outputs, rows):
        return int(next(iter(outputs[0].values())).argmax())

    def metric_inputs(self, results, targets):
        return torch.tensor(results), torch.tensor(targets)


def run(client, *arguments, **options):
    metrics = {"confusion": torchmetrics.ConfusionMatrix("multiclass", num_classes=3)}
    try:
        report = evaluate(client, *arguments, metrics=metrics, progress=False, **options)
    except FastNNError as error:
        return f"{type(error).__name__}: {error}"
    return [report.examples, report.metrics["confusion"]]


def main(url, folder, store_port):
    rank = int(os.environ["RANK"])
    # Meet at the test's store, which listens on loopback. torch's own listens everywhere.
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=store_port, TORCHELASTIC_USE_AGENT_STORE="True"
    )
    client = FastNNClient(url, "linear")
    seen = {"examples": run(client, EXAMPLES, Rows(), distributed=True), "encoded": Rows.encoded}
    torch.manual_seed(rank)
    bad_last = [*EXAMPLES[:-1], {"row": ROWS[0]}]
    cases = {
        "generator": (iter(EXAMPLES), Rows()),
        "loader": (DataLoader(DATASET, 8),),
        "shuffled": (DataLoader(DATASET, 7, shuffle=True),),
        "batches": (list(DataLoader(DATASET, 50)),),
        "one": (EXAMPLES[:1], Rows()),
        "sampler": (DataLoader(DATASET, 8, sampler=DistributedSampler(DATASET)),),
        "subset": (DataLoader(Subset(DATASET, range(rank, 600, 2)), 8),),
        "sliced": (EXAMPLES[rank:600:2], Rows()),
        "differs later": (iter([EXAMPLES[0], EXAMPLES[1 + rank]]), Rows()),
        "bad": (bad_last, Rows()),
    }
    for name, arguments in cases.items():
        seen[name] = run(client, *arguments, distributed=True)
    if rank == 0:  # the other rank waits below, so any collective here would hang
        seen["alone"] = run(client, DataLoader(DATASET, 8))
    dist.barrier()
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
