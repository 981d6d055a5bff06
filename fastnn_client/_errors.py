"""The errors that callers catch. Each pickles."""

from importlib.util import find_spec


class FastNNError(Exception):
    """The base of every error that this library raises."""


class InputError(FastNNError, ValueError):
    """A batch, file or argument is wrong. Nothing was sent."""


class TransportError(FastNNError):
    """The connection failed, or broke before the reply was whole."""


class ConnectError(TransportError):
    """No connection could be made."""


class RequestTimeout(TransportError, TimeoutError):
    """The deadline passed, or a stream stayed silent for too long."""


class ServerError(FastNNError):
    """The server reported a failure. The message holds the server's own, whole."""


class ModelNotFound(ServerError):
    """The server has no such model or version, or has not loaded it."""


class InvalidRequest(ServerError):
    """The server refused the request as it was made."""


class AccessDenied(ServerError):
    """Credentials are missing or wrong, or this part of the API is restricted."""


class Unavailable(ServerError):
    """The server cannot take the request now: its queue is full or the model is loading.

    Attributes:
        retry_after: The seconds that the server or a gateway asked to wait, if it did.
        may_have_run: Whether a proxy gave up on a request that may have reached the model.
    """

    retry_after: float | None = None
    may_have_run: bool = False
    _is_busy: bool = False  # a full queue or a rate limit, and so no restart


class ProtocolError(FastNNError):
    """The reply was malformed, or past a stated limit."""


class ModelChanged(FastNNError):
    """Other weights answered, under the version number that the call had begun with."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise an error that names `extra` unless all of `modules` are installed."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise FastNNError(
            f"{purpose} needs {', '.join(missing)}: install fastnn-client with its [{extra}] "
            f'extra, for example with pip install ".[{extra}]" in a clone'
        )
