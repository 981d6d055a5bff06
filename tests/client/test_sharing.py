"""One client in many threads and processes: everyone gets their own answers."""

import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from client.driving import Asking, eventually
from torch.utils.data import DataLoader

from fastnn_client import FastNNClient


@pytest.mark.parametrize("shared_memory", [False, True])
def test_eight_threads(connect, zoo, shared_memory):
    client = connect(zoo, "rows", shared_memory=shared_memory)
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda n: int(client.request([[[n]]]).x_out), range(400))
        assert list(answers) == list(range(400))


@pytest.mark.parametrize(
    ("method", "shared_memory"),
    [("fork", False), ("fork", True), pytest.param("spawn", False, marks=pytest.mark.full)],
)
def test_dataloader_workers_after_use_in_the_parent(url, zoo, method, shared_memory):
    with FastNNClient(url, "rows", timeout=20, shared_memory=shared_memory) as client:
        dataset = Asking(client)
        assert dataset[10] == 10
        stream = FastNNClient(url, "ticker").stream(0, parameters={"count": 20, "pause": 0.02})
        next(stream)
        loader = DataLoader(dataset, num_workers=2, multiprocessing_context=method, timeout=90)
        assert [(int(answer), dataset[i]) for i, answer in enumerate(loader)] == [
            (i, i) for i in range(60)
        ]
        assert len(list(stream)) == 19


def test_a_used_client_pickles(url):
    client = FastNNClient(url, "rows", output_names={"y": "x_out"}, headers={"a": "b"})
    client.submit([[[1]]]).result()
    twin = pickle.loads(pickle.dumps(client))
    client.close()
    assert twin.request([[[2]]]).y.tolist() == [[2]]


@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.full)])
def test_clients_opened_and_closed_leave_nothing(connect, zoo, count):
    def use():
        with connect(zoo, "rows", shared_memory=True) as client:
            assert len(list(client.map([[[[1]]]] * 2))) == 2
        connect.clients.clear()

    process = psutil.Process()
    for _ in range(10):
        use()
    gc.collect()
    threads, descriptors, memory = (
        threading.active_count(),
        process.num_fds(),
        process.memory_info().rss,
    )
    for _ in range(count):
        use()
    gc.collect()
    eventually(lambda: threading.active_count() <= threads and process.num_fds() <= descriptors + 2)
    assert process.memory_info().rss - memory < 20e6
