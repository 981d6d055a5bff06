"""Finding out whether a model's answer for a row depends on the other rows of its request."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from fastnn_client._clients.session import Session
from fastnn_client._errors import InputError, InvalidRequest, ServerError
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client._runs.batching import Budget, Window
from fastnn_client._runs.callers import Caller
from fastnn_client.processors.rows import Rows

# Of an output's size. A GPU's rounding stays below these, and dynamic int8 does not.
_ROUNDING, _HALF_ROUNDING = 3e-3, 3e-2
_ROWS_ALONE = 2

# For each client: its model, the longest row that was tried with it, and what that showed.
_findings: "WeakKeyDictionary[Session, tuple[ServedModel, int, bool]]" = WeakKeyDictionary()


async def depends_on_batch(
    caller: Caller,
    model: ServedModel,
    window: Window,
    budget: Budget,
    send: Callable[[Rows], Awaitable[Mapping[str, Any]]],
) -> bool:
    """Send a window's shortest rows beside its longest, and then alone.

    That is done again only for a longer row, as some models change course past a length.
    """
    order, lengths = window.order, window.columns.lengths
    longest = lengths.item(order[0])
    known, tried, depends = _findings.get(caller.session, (None, 0, False))
    if known is not None and _is_same(known, model) and (depends or longest <= tried):
        return depends
    if budget.one_length:
        order = order[lengths[order] == np.bincount(lengths).argmax()]
    if len(order) < 2:
        return False
    alone = 1 if known is not None and _is_same(known, model) else _ROWS_ALONE
    chosen = np.array([order[0], *order[1:][-min(alone, budget.most_rows - 1) :]])
    depends = False
    try:
        depends = await _differ(Rows(window.columns, chosen), caller, model, send)
    except (InputError, ServerError) as error:  # the run will meet it too, or send less at once
        if type(error) not in (InputError, InvalidRequest, ServerError):
            raise
    _findings[caller.session] = model, longest, depends
    return depends


def _is_same(first: ServedModel, second: ServedModel) -> bool:
    return first is second or first == second


async def _differ(
    rows: Rows,
    caller: Caller,
    model: ServedModel,
    send: Callable[[Rows], Awaitable[Mapping[str, Any]]],
) -> bool:
    together = await send(rows)
    left = caller.processor.padding_side == "left"
    is_half = any(one.datatype in ("FP16", "BF16") for one in model.spec.outputs)
    is_half = is_half or model.record.precision == "fp16"
    rounding = _HALF_ROUNDING if is_half else _ROUNDING
    for place in range(1, len(rows)):
        alone = await send(rows[place : place + 1])
        # A model that answers at random gains nothing from rows alone.
        if _moved(together, place, alone, left, rounding):
            return not _moved(await send(rows[place : place + 1]), 0, alone, left, rounding)
    return False


def _moved(
    batch: Mapping[str, Any], place: int, alone: Mapping[str, Any], left: bool, rounding: float
) -> bool:
    """Whether a row's numbers in a batch differ from those that it got alone, padding aside."""
    for name in alone:
        own, theirs = alone[name], batch[name]
        if not (isinstance(own, torch.Tensor) and own.is_floating_point() and own.numel()):
            continue
        if own.shape[:1] != (1,) or len(theirs) <= place or own.ndim != theirs.ndim:
            continue
        own, theirs = own[0].float(), theirs[place].float()
        theirs = theirs[tuple(slice(-size, None) if left else slice(size) for size in own.shape)]
        if theirs.shape == own.shape and (theirs - own).abs().max() > rounding * own.abs().max():
            return True
    return False
