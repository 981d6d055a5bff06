"""The code in the README and the manual."""

import doctest
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer

from fastnn_client import FastNNClient, LocalTriton
from fastnn_client._cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A page that starts a server takes many seconds, so only a new user's first two always run.
FIRST = {"README.md", "index.md"}
HEAVY = {page.name for page in PAGES if "LocalTriton(" in page.read_text()} - FIRST


def blocks(page, *languages):
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.full] * (page.name in HEAVY))
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_a_page_runs(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    command = [sys.executable, "page.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert not re.search("Warning|Traceback", done.stderr), done.stderr


def test_the_references_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = "".join(page.read_text() for page in (ROOT / "docs/reference").iterdir())
    shown = {}
    for name, members in re.findall(r"^::: (\S+)(?:\n.*\[(.*)\])?", pages, re.M):
        for own in name, *(f"{name}.{member}" for member in members.split(", ") if member):
            shown[own] = pkgutil.resolve_name(own).__doc__ or ""
    (task,) = (own for own in blocks(ROOT / "docs/processors.md", "python") if "class Right" in own)
    names, runner = {"torch": torch}, doctest.DocTestRunner()
    exec(task.partition("\nsums =")[0], names)
    with (
        LocalTriton(models=["simple"]) as triton,
        FastNNClient(triton.grpc_url, "simple") as client,
    ):
        names |= {"triton": triton, "client": client}
        for name, text in shown.items():
            runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, 0))
    assert runner.tries > 20
    assert not runner.failures


@pytest.mark.parametrize("needs_harness", [False, pytest.param(True, marks=pytest.mark.full)])
def test_code_compiles_and_its_imports_exist(needs_harness):
    every = [block for page in PAGES for block in blocks(page, "py", "python")]
    fragments = [block for block in every if ("lm_eval" in block) == needs_harness]
    assert fragments
    for fragment in fragments:
        compile(fragment, "fragment", "exec")
        exec("\n".join(re.findall(r"^from (?:fastnn_client|lm_eval)\b.*", fragment, re.M)), {})


def test_the_architecture_lists_the_layers_that_are_checked():
    checked = re.search(r"^layers = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    section = (ROOT / "docs/architecture.md").read_text().split("\n## ")[1]
    shown = [re.findall(r"\w+", cell) for cell in re.findall(r"^\| (`.*?) \|", section, re.M)]
    assert shown == [layer.split(" | ") for layer in re.findall(r'"(.*)"', checked[1])]


def test_commands_parse():
    shell = "".join(block for page in PAGES for block in blocks(page, "bash", "console", "sh"))
    lines = re.findall(r"^(?:\$ )?fastnn (.*)", shell, re.M)
    assert len(lines) > 20
    commands = typer.main.get_command(app).commands
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)


@pytest.mark.full
def test_a_notebook_kernel_streams_and_survives_an_interrupt(tmp_path):
    from jupyter_client.manager import start_new_kernel

    manager, kernel = start_new_kernel(cwd=str(tmp_path))
    printed = []

    def run(code, interrupt=False):
        def on_output(message):
            if text := message["content"].get("text"):
                printed.append(text)
                if interrupt and len(printed) == 1:
                    manager.interrupt_kernel()

        printed.clear()
        return kernel.execute_interactive(code, output_hook=on_output, timeout=300)["content"]

    try:
        run("from fastnn_client import *; triton = LocalTriton(models=['llm']).start()")
        run("llm = FastNNClient(triton.grpc_url, 'llm')")
        endless = "for piece in llm.generate('1, 2, 3,', max_tokens=5000): print(piece, flush=True)"
        assert run(endless, interrupt=True)["ename"] == "KeyboardInterrupt"
        run("print(''.join(llm.generate('1, 2, 3,', max_tokens=3)))")
        assert "".join(printed).strip() == "4,"
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
