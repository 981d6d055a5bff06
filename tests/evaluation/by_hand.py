"""Models of a few lines, served without an export."""

import textwrap

from text import tiny_checkpoints as tiny

from fastnn_client.processors import TextClassificationProcessor

TOKENIZER = tiny.bert_tokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "bad", "good", "film"])
IDS = "input_ids INT64 -1", "attention_mask INT64 -1"
# A text that starts with "good" has an odd id there.
RIGHT = 'odd = i["input_ids"][:, 1] % 2\nreturn np.stack([1 - odd, odd], 1) * 3.0'
WRONG = RIGHT.replace("1 - odd, odd", "odd, 1 - odd")
CODE = """
import os, time, numpy as np, triton_python_backend_utils as pb

def run(i):
{body}

class TritonPythonModel:
    def execute(self, requests):
        given = [{{t.name(): t.as_numpy() for t in one.inputs()}} for one in requests]
        joined = run({{name: np.concatenate([own[name] for own in given]) for name in given[0]}})
        ends = np.cumsum([len(next(iter(own.values()))) for own in given])[:-1]
        parts = np.split(np.float32(joined), ends)
        return [pb.InferenceResponse([pb.Tensor("{output}", part)]) for part in parts]
"""


def write_model(repository, name, body=RIGHT, inputs=IDS, output="logits FP32 2", more=""):
    lines = ['backend: "python" max_batch_size: 512 instance_group { kind: KIND_CPU }', more]
    for kind, tensor in [*(("input", one) for one in inputs), ("output", output)]:
        own, datatype, dims = tensor.split()
        lines.append(f'{kind} {{ name: "{own}" data_type: TYPE_{datatype} dims: [{dims}] }}')
    (repository / name / "1").mkdir(parents=True, exist_ok=True)
    (repository / name / "config.pbtxt").write_text("\n".join(lines))
    code = CODE.format(body=textwrap.indent(body, "    "), output=output.split()[0])
    (repository / name / "1/model.py").write_text(code)


def reviews(count):
    """The model RIGHT is right on all of them."""
    return [
        {"text": ["bad", "good"][n % 2] + " film" * (n % 7), "label": ["neg", "pos"][n % 2]}
        for n in range(count)
    ]


def classifier(**options):
    return TextClassificationProcessor(TOKENIZER, labels=["neg", "pos"], **options)
