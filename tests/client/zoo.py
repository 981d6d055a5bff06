"""The models that the client's tests and the benchmarks run against."""

import shutil
from pathlib import Path

DATATYPES = [
    "BOOL",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "FP16",
    "BF16",
    "FP32",
    "FP64",
    "BYTES",
]
DECOUPLED = "model_transaction_policy { decoupled: true }"


def write_model(repository, name, code, inputs, outputs, max_batch_size=0, extra="", versions=(1,)):
    """A tensor is written `"name TYPE dim dim"`, with `?` after the name if it is optional."""
    folder = Path(repository) / name
    for version in versions:
        (folder / str(version)).mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(__file__).parent / "models" / f"{code}.py", folder / f"{version}/model.py")
    lines = ['backend: "python"', f"max_batch_size: {max_batch_size}", extra]
    for kind, tensors in (("input", inputs), ("output", outputs)):
        for tensor in tensors:
            label, datatype, *dims = tensor.split()
            datatype = "STRING" if datatype == "BYTES" else datatype
            lines.append(
                f'{kind} {{ name: "{label.rstrip("?")}" data_type: TYPE_{datatype} '
                f"dims: [{', '.join(dims)}] {'optional: true' * label.endswith('?')} }}"
            )
    (folder / "config.pbtxt").write_text("\n".join(lines))


def write_echo(repository, name, inputs, more_outputs=(), **options):
    outputs = [f"{t.split()[0].rstrip('?')}_out {t.split(maxsplit=1)[1]}" for t in inputs]
    write_model(repository, name, "echo", inputs, [*outputs, *more_outputs], **options)


def instances(count):
    return f"instance_group {{ count: {count} kind: KIND_CPU }}"


def write_rows(repository, name="rows", count=1, extra=""):
    """Rows of `x`: 666 makes it fail, and a negative value is milliseconds to sleep."""
    options = {"max_batch_size": 4, "extra": f"{instances(count)} {extra}"}
    write_echo(repository, name, ["x INT32 -1"], ["rows INT32 -1"], **options)


def write_ticker(repository):
    outputs = ["tick INT64 1", "wave FP32 -1 2"]
    write_model(repository, "ticker", "ticker", ["first INT64 1"], outputs, 4, DECOUPLED)


def write_accumulator(repository):
    batching = "sequence_batching { oldest { max_candidate_sequences: 8 } "
    batching += "max_sequence_idle_microseconds: 600000000 }"
    outputs = ["sum INT64 1", "open INT64 1", "id INT64 1"]
    write_model(repository, "accumulator", "accumulator", ["x INT32 1"], outputs, 1, batching)


def write_zoo(repository):
    write_echo(repository, "dtypes", [f"{datatype}? {datatype} -1" for datatype in DATATYPES])
    write_rows(repository, count=3)
    write_echo(
        repository,
        "mixed",
        ["first? INT32 1", "ids INT64 -1", "middle? FP32 1", "text BYTES 1", "last? FP32 3"],
        max_batch_size=4,
    )
    write_echo(repository, "flat", ["x FP32 -1 2"], ["parameters BYTES 1"])
    write_echo(repository, "named", ["x INT32 1"], ["request_id BYTES 1"], max_batch_size=4)
    write_echo(repository, "texts", ["any? BYTES -1", "two? BYTES 2"], max_batch_size=4)
    write_ticker(repository)
    write_accumulator(repository)
