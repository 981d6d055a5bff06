import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from evaluation import ranks_job
from sklearn.metrics import confusion_matrix
from text import tiny_checkpoints as tiny

from fastnn_client.processors import TextClassificationProcessor

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def ranks(served, tmp_path_factory):
    """What each of two real torchrun ranks saw."""
    folder = tmp_path_factory.mktemp("ranks")
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-endpoint={folder / 'rendezvous'}", ranks_job.__file__]
    command += [served.server.grpc_url, str(folder), str(store.port)]
    loopback_only = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with subprocess.Popen(command, env={**os.environ, **loopback_only}) as job:
        try:
            assert job.wait(300) == 0
        finally:
            job.terminate()  # which torchrun passes on to the ranks
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(scope="module")
def whole(served):
    rows, labels = ranks_job.DATASET.tensors
    return [601, confusion_matrix(labels, served.modules["linear"](rows).argmax(-1)).tolist()]


@pytest.mark.parametrize("case", ["examples", "generator", "loader", "shuffled", "batches"])
def test_every_rank_gets_the_score_of_the_whole(ranks, whole, case):
    assert [seen[case] for seen in ranks] == [whole, whole]


def test_the_ranks_share_the_work(ranks):
    assert [seen["encoded"] for seen in ranks] == [301, 300]
    assert [seen["one"][0] for seen in ranks] == [1, 1]


@pytest.mark.parametrize("case", ["sampler", "subset", "sliced", "differs later"])
def test_sharded_data_is_refused_on_every_rank(ranks, case):
    for seen in ranks:
        assert seen[case].startswith("InputError")
        assert "already sharded" in seen[case]


def test_one_ranks_failure_is_every_ranks(ranks):
    message = "example 600: it has no 'label' to score against"
    assert [seen["bad"].partition(": ")[2] for seen in ranks] == [
        message,
        f"rank 0 failed: {message}",
    ]


def test_without_the_flag_a_rank_waits_for_no_other(ranks, whole):
    assert ranks[0]["alone"] == whole


def test_the_flag_is_harmless_outside_torchrun(served, whole):
    with served.client("linear") as client:
        assert (
            ranks_job.run(client, ranks_job.EXAMPLES, ranks_job.Rows(), distributed=True) == whole
        )


ON_LOCAL_RAY = """
import runpy, sys, ray
ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=100 * 2**20)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
ray.shutdown()
"""


@pytest.mark.full
def test_the_ray_example_labels_every_line(served, tmp_path):
    pytest.importorskip("ray")
    texts = [tiny.sentence(1 + i % 20, i) for i in range(301)]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    # Without this file Ray asks cloud metadata services where it runs, even with usage stats off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    command = [sys.executable, "-c", ON_LOCAL_RAY, EXAMPLES / "ray_map_batches.py", "texts.txt"]
    command += ["labelled", "--url", served.server.grpc_url, "--model", "sentiment"]
    with tempfile.TemporaryDirectory() as sockets:  # a short path, as Unix sockets need
        settings = {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": sockets,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
        }
        subprocess.run(command, cwd=tmp_path, env={**os.environ, **settings}, check=True)
    lines = [line for p in (tmp_path / "labelled").iterdir() for line in p.read_text().splitlines()]
    processor = TextClassificationProcessor.from_pretrained(served.folder / "sentiment")
    expected = tiny.run_locally(processor, served.modules["sentiment"], texts)
    assert sorted((row["text"], row["label"]) for row in map(json.loads, lines)) == sorted(
        zip(texts, (result.label for result in expected), strict=True)
    )
