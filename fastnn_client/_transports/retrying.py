"""Which failures are tried again, and after how long."""

import random

from fastnn_client._errors import (
    ConnectError,
    FastNNError,
    InputError,
    InvalidRequest,
    ModelNotFound,
    RequestTimeout,
    ServerError,
    TransportError,
    Unavailable,
)
from fastnn_client._protocol.spec import ModelSpec

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
# Its own source: a training script's seed must neither be consumed nor put ranks in step.
_jitter = random.SystemRandom()


def is_transient(error: FastNNError) -> bool:
    """Whether the same request may well succeed later."""
    return isinstance(error, TransportError | Unavailable) and not isinstance(error, RequestTimeout)


def proxy_gave_up(error: BaseException) -> bool:
    """Whether a proxy answered in the server's place, after it may have passed the request on."""
    return isinstance(error, Unavailable) and error.may_have_run


def never_ran(error: BaseException) -> bool:
    """Whether the model surely did not start on the request."""
    return isinstance(error, ConnectError | Unavailable) and not proxy_gave_up(error)


def outcome_unknown(error: BaseException) -> bool:
    """Whether the model may have run, with no word of that from the server itself."""
    return proxy_gave_up(error) or not isinstance(error, ConnectError | InputError | ServerError)


def may_hide_restart(error: BaseException | None) -> bool:
    """Whether the next answer may come from a server or a model that was started since."""
    if isinstance(error, Unavailable):
        return not error._is_busy
    return isinstance(error, TransportError | ModelNotFound)


def may_be_stale(error: FastNNError, spec: ModelSpec) -> bool:
    """Whether a model reloaded with another signature would fail like this."""
    return isinstance(error, InputError | InvalidRequest) or (
        spec.decoupled and type(error) is ServerError  # in a stream, an error has no code
    )


def pause_before_retry(
    failures: int, retries: int | None, remaining: float, retry_after: float | None
) -> float | None:
    """The seconds to wait after this many failures, or `None` to give up."""
    if retries is not None and failures > retries:
        return None
    ceiling = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2.0 ** min(failures - 1, 16))
    pause = (retry_after or 0.0) + _jitter.uniform(ceiling / 2, ceiling)
    return pause if pause + _FIRST_PAUSE < remaining else None
