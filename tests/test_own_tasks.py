"""A built-in task is nothing that a user could not write."""

import ast
import importlib.util
import inspect
import sys
from pathlib import Path

import pytest
from text import tiny_checkpoints as tiny

from fastnn_client import processors

TASKS = [
    kind
    for kind in (getattr(processors, name) for name in processors.__all__)
    if inspect.isclass(kind) and issubclass(kind, processors.Processor)
    if kind is not processors.Processor
]


@pytest.mark.parametrize("kind", TASKS)
def test_a_task_imports_only_public_names(kind):
    for node in ast.walk(ast.parse(Path(inspect.getfile(kind)).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fastnn_client"):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
            assert not [name for name in names if name.startswith("_")]


@pytest.mark.parametrize("kind", TASKS)
def test_a_copy_has_the_same_settings_and_rows(kind, monkeypatch):
    spec = importlib.util.spec_from_file_location("my_task", inspect.getfile(kind))
    monkeypatch.setitem(sys.modules, "my_task", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    copy = getattr(module, kind.__name__)

    def settings(own):
        values = {name: getattr(own, name) for name in dir(own) if not name.startswith("__")}
        return {name: v for name, v in values.items() if isinstance(v, int | str | tuple | None)}

    assert settings(copy) == settings(kind)
    if kind is processors.TextClassificationProcessor:
        pair = (one(tiny.wordpiece_tokenizer(), labels="ab") for one in (kind, copy))
        ours, theirs = (next(iter(one.process_batch(["a river", "bob"]))) for one in pair)
        assert ours["input_ids"].equal(theirs["input_ids"])
