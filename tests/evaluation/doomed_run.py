"""An evaluation that the kernel kills when its file reaches a given size."""

import resource
import signal

from fastnn_client import evaluate, evaluate_retrieval


def run(client, examples, processor, path, size=None):
    if size:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # as sudden as SIGKILL, and at an exact byte
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    # One row at a time, so that no output depends on where the run was cut.
    options = {"predictions": path, "resume": True, "batch_tokens": 1, "concurrency": 1}
    score = evaluate_retrieval if processor.task == "retrieval" else evaluate
    return score(client, examples, processor, progress=False, **options)
