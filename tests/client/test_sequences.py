import pytest

from fastnn_client import InputError, RequestTimeout, Unavailable


def open_sequences(client):
    with client.sequence() as sequence:
        return int(sequence.request(0, end=True).open) - 1


def test_sequences_keep_their_own_state_and_end_with_the_block(connect, zoo):
    client = connect(zoo, "accumulator")
    with client.sequence() as one, client.sequence() as two:
        steps = [(one.request(n), two.request(10 * n)) for n in (1, 2, 3)]
        assert open_sequences(client) == 2
    assert [(int(a.sum), int(b.sum)) for a, b in steps] == [(1, 10), (3, 30), (6, 60)]
    assert len({int(out.id) for step in steps for out in step} - {0}) == 2
    assert open_sequences(client) == 0


def test_an_exception_ends_the_sequence(connect, zoo):
    client = connect(zoo, "accumulator")
    with pytest.raises(ZeroDivisionError), client.sequence() as sequence:
        int(sequence.request(1).sum) / 0
    assert open_sequences(client) == 0
    with pytest.raises(InputError, match="has ended"):
        sequence.request(1)


def test_a_failed_step_is_never_retried(connect, zoo):
    with connect(zoo, "accumulator").sequence() as sequence:
        sequence.request(1)
        with pytest.raises(Unavailable):
            sequence.request(10, parameters={"fail": True})
        assert int(sequence.request(0).sum) == 11


def test_a_step_without_an_answer_spoils_the_sequence(connect, zoo):
    with connect(zoo, "accumulator").sequence() as sequence:
        sequence.request(1)
        with pytest.raises(RequestTimeout):
            sequence.request(1, timeout=0.1, parameters={"sleep": 0.3})
        with pytest.raises(InputError, match="unknown state"):
            sequence.request(1)


def test_misuse_is_explained(connect, zoo):
    client = connect(zoo, "accumulator")
    with pytest.raises(InputError, match=r"client.sequence\(\)"):
        client.request(1)
    with client.sequence() as sequence, pytest.raises(InputError, match="cannot be split"):
        sequence.request({"x": [1, 2]})
