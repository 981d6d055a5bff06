"""Which failures are tried again, and after how long."""

import random

from fastnn_client._values.errors import (
    ConnectError,
    FastNNError,
    InputError,
    RequestTimeout,
    ServerError,
    TransportError,
    Unavailable,
)

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
# Its own source: a training script's seed must neither be consumed nor put ranks in step.
_jitter = random.SystemRandom()


def is_transient(error: FastNNError) -> bool:
    """Whether the same request may well succeed later."""
    return isinstance(error, TransportError | Unavailable) and not isinstance(error, RequestTimeout)


def never_ran(error: BaseException) -> bool:
    """Whether the model surely did not start on the request."""
    return isinstance(error, ConnectError) or (
        isinstance(error, Unavailable) and not error.may_have_run
    )


def outcome_unknown(error: BaseException) -> bool:
    """Whether the model may have run, with no word of that from the server itself."""
    if isinstance(error, Unavailable):
        return error.may_have_run
    return not isinstance(error, ConnectError | InputError | ServerError)


def pause_before_retry(failures: int, retries: int | None, remaining: float) -> float | None:
    """The seconds to wait after this many failures, or `None` to give up."""
    if retries is not None and failures > retries:
        return None
    ceiling = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2.0 ** min(failures - 1, 16))
    pause = _jitter.uniform(ceiling / 2, ceiling)
    return pause if pause + _FIRST_PAUSE < remaining else None
