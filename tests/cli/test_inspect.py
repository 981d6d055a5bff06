import pytest

import fastnn_client


def rows(text):
    return [line.split() for line in text.splitlines()]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_models_and_a_signature(fastnn, server, protocol):
    address = getattr(server, f"{protocol}_url").partition("://")[2]
    assert ["tagger", "1", "READY"] in rows(fastnn("inspect", "--url", address).out)
    shown = fastnn("inspect", "--url", address, "--model", "classifier").out
    assert "batches of up to 32" in shown
    assert ["input", "input_ids", "INT64", "[-1,", "-1]"] in rows(shown)
    assert ["output", "logits", "FP32", "[-1,", "2]"] in rows(shown)


def test_without_a_url_it_shows_the_bundled_models(fastnn):
    assert ["llm", "not", "loaded"] in rows(fastnn("inspect").out)


def test_a_misspelt_model_lists_those_that_exist(fastnn, server):
    assert (
        "classifier (version 1)" in fastnn("inspect", "clasifier", "-u", server.grpc_url).failure()
    )


def test_the_version(fastnn):
    assert fastnn("--version").out == f"{fastnn_client.__version__}\n"
