"""The code in the README and the manual."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from fastnn_client._cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HEAVY = {"streaming.md"}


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


def test_fragments_compile_and_their_imports_exist():
    fragments = [block for page in PAGES for block in blocks(page, "py")]
    assert fragments
    for fragment in fragments:
        compile(fragment, "fragment", "exec")
        exec("\n".join(re.findall(r"^from .*", fragment, re.M)), {})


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
