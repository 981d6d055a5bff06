"""lm-evaluation-harness's own tasks, reading local files in place of the Hub's."""

import json
import re
from pathlib import Path

import lm_eval.tasks
from datasets import Dataset, DatasetDict
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml


def local_task(definition, rows):
    config = load_yaml(Path(lm_eval.tasks.__file__).parent / definition)
    splits = DatasetDict(dict.fromkeys(("train", "validation", "test"), Dataset.from_list(rows)))
    return ConfigurableTask(config={**config, "custom_dataset": lambda **_: splits})


def _json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def lambada(data, rows=None):
    texts = _json_lines(data / "lambada" / "lambada_test.jsonl")
    return local_task("lambada/lambada_openai.yaml", texts[:rows])


def piqa(data, rows=None):
    labels = (data / "piqa" / "valid-labels.lst").read_text().split()
    choices = zip(_json_lines(data / "piqa" / "valid.jsonl"), labels, strict=True)
    return local_task("piqa/piqa.yaml", [{**row, "label": int(n)} for row, n in choices][:rows])


def wikitext(data, articles):
    """The shortest articles."""
    text = (data / "wikitext2" / "wiki.test.raw").read_text(encoding="utf-8")
    pages = re.split(r"(?<=\n)(?= \n = [^=\n]* = \n \n)", text)
    shortest = sorted(pages, key=len)[:articles]
    return local_task("wikitext/wikitext.yaml", [{"page": page} for page in shortest])
