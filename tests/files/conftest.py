import pytest

from fastnn_client import read_examples
from fastnn_client.processors import Processor


@pytest.fixture
def read(tmp_path):
    """Save `content` and read it back, leaving out where each example came from."""

    def save_and_read(content, name="data.csv", task="text-classification", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [
            {key: value for key, value in example.items() if "source" not in key}
            for example in read_examples(path, task, **options)
        ]

    return save_and_read


class OwnTask(Processor):
    """A user's processor, which states no columns."""


@pytest.fixture
def own_task():
    return f"{__name__}:OwnTask"
