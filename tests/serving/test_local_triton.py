import os
import shutil
import signal
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest
from serving.reference_client import connect, eventually, infer
from serving.repositories import BUNDLED, serving

from fastnn_client import FastNNError, InputError, LocalTriton

ROWS = np.arange(48, dtype=np.int32).reshape(3, 16)


def assert_adds(server, model="simple"):
    outputs = infer(server, model, {"INPUT0": ROWS, "INPUT1": 3 * ROWS})
    assert outputs["OUTPUT0"].tolist() == (4 * ROWS).tolist()
    assert outputs["OUTPUT1"].tolist() == (-2 * ROWS).tolist()


def family_of(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def regions_of(pid):
    return {Path(m.path) for m in psutil.Process(pid).memory_maps() if "/dev/shm/" in m.path}


def assert_gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(ended, processes)))


def repository_with(folder, addition=""):
    shutil.copytree(BUNDLED / "simple", folder / "adder")
    code = folder / "adder/1/model.py"
    code.write_text(code.read_text() + addition)
    return folder


def test_serves_only_what_was_asked_on_loopback_and_leaves_nothing():
    with LocalTriton(models=["simple"]) as server:
        assert_adds(server)
        with connect(server) as client:
            assert client.is_server_ready()
            index = client.get_model_repository_index().models
        assert {model.name: model.state for model in index if model.state} == {"simple": "READY"}
        assert {model.name for model in index} == {
            "asr",
            "simple",
            "distilbert-squad",
            "llm",
            "vlm",
            "tts",
        }
        sockets = psutil.Process(server.pid).net_connections()
        hosts = [s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"]
        assert hosts == ["127.0.0.1"] * 3
        processes, regions = family_of(server.pid), regions_of(server.pid)
    assert_gone(processes)
    assert regions
    assert not [region for region in regions if region.exists()]


def test_restarts_on_the_same_ports_after_a_kill_and_stops_while_frozen(tmp_path):
    with LocalTriton(repository_with(tmp_path / "my models; $(é)")) as server:
        urls, first = (server.http_url, server.grpc_url), family_of(server.pid)
        os.kill(server.pid, signal.SIGKILL)
        assert_gone(first)
        server.start()
        assert (server.http_url, server.grpc_url) == urls
        assert_adds(server, "adder")
        second = family_of(server.pid)
        os.kill(server.pid, signal.SIGSTOP)
    assert_gone(second)


def test_models_import_nothing_from_the_current_folder_and_still_open_its_files(
    tmp_path, monkeypatch
):
    for name in ("colorsys", "json", "numpy"):
        (tmp_path / f"{name}.py").write_text("raise RuntimeError('a stray file ran')")
    code = "import colorsys, importlib.util, json\nopen('json.py').close()\n"
    code += "assert not importlib.util.find_spec('models')"
    monkeypatch.chdir(tmp_path)
    with LocalTriton(repository_with(tmp_path / "models", code)) as server:
        assert_adds(server, "adder")


def test_a_model_loads_later_and_is_finalized(tmp_path):
    mark = tmp_path / "finalized"
    code = f"def finalize(self): open({str(mark)!r}, 'w').close()\n"
    repository = repository_with(
        tmp_path / "models", code + "TritonPythonModel.finalize = finalize"
    )
    restricted = ["--http-restricted-api", "inference,model-repository:key=secret"]
    with LocalTriton(repository, models=[], server_args=restricted) as server:
        with connect(server) as client:
            assert not client.is_model_ready("adder")
            client.load_model("adder")
        assert_adds(server, "adder")
    assert mark.exists()


@pytest.mark.parametrize(
    ("ending", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 0), (signal.SIGTERM, 0)]
)
def test_the_command_serves_and_nothing_outlives_it(ending, status):
    with serving("--model", "simple") as server:
        assert_adds(server)
        processes = family_of(server.process.pid)
        server.process.send_signal(ending)
        assert server.process.wait(30) == status
        assert "Traceback" not in server.process.stderr.read()
    assert len(processes) >= 4
    assert_gone(processes)
    assert not server.log_path.parent.exists()


def test_a_model_that_fails_to_load_shows_its_error(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    repository = repository_with(tmp_path, "raise RuntimeError('no weights today')")
    with pytest.raises(FastNNError, match="'adder'.*RuntimeError: no weights today"):
        LocalTriton(repository).start()
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_load_that_hangs_times_out(tmp_path):
    with pytest.raises(FastNNError, match="did not start within 1 s"):
        LocalTriton(repository_with(tmp_path, "import time; time.sleep(60)"), timeout=1).start()


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(FastNNError, match=f"grpc port {port} cannot be used"):
            LocalTriton(models=[], grpc_port=port).start()


def test_an_unknown_flag_is_named():
    with pytest.raises(FastNNError, match="no-such-flag"):
        LocalTriton(models=[], server_args=["--no-such-flag=1"]).start()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": ["simpel"]}, "Did you mean 'simple'"),
        ({"repository": "no/such/folder"}, "is not a folder"),
        ({"repository": BUNDLED / "simple"}, "give the folder that holds it"),
        ({"server_args": ["--http-port=1"]}, "sets itself"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(InputError, match=message):
        LocalTriton(**options).start()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('parameters { key: "fastnn_format" value { string_value: "4" } }', "upgrade"),
        ("max_batch_size: many", "config.pbtxt is not a valid model config: 1:"),
    ],
)
def test_a_config_that_cannot_be_read_is_refused(tmp_path, config, message):
    (repository_with(tmp_path) / "adder/config.pbtxt").write_text(config)
    with pytest.raises(InputError, match=message):
        LocalTriton(tmp_path).start()
