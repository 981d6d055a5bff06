"""Optional dependencies."""

from importlib.util import find_spec

from fastnn_client._values.errors import FastNNError


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise an error that names `extra` unless all of `modules` are installed."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise FastNNError(
            f"{purpose} needs {', '.join(missing)}: install fastnn-client with its [{extra}] "
            f'extra, for example with pip install ".[{extra}]" in a clone'
        )
