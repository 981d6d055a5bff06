from pathlib import Path


def test_each_export_adds_a_version_and_none_is_overwritten(fastnn, classifier):
    command = ["export", classifier, "models", "--name", "mine"]
    assert fastnn(*command).out == "models/mine\n"
    first = Path("models/mine/1/model.onnx").read_bytes()
    assert fastnn(*command).code == 0
    assert "never overwritten" in fastnn(*command, "--version", 1).failure()
    assert {path.name for path in Path("models/mine").glob("[0-9]")} == {"1", "2"}
    assert Path("models/mine/1/model.onnx").read_bytes() == first
