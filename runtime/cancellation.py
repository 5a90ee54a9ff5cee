"""Cooperative cancellation: the caller of a long computation can stop it at the next safe point."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_CANCEL_CONDITION: ContextVar[Callable[[], object]] = ContextVar("cancel_condition", default=bool)


class Cancelled(BaseException):
    """The computation was cancelled. This is not an `Exception`, so that it is never handled as a failure."""


@contextmanager
def cancel_when(condition: Callable[[], object]) -> Iterator[None]:
    """Make `raise_if_cancelled` call `condition` inside the block, on this thread."""
    token = _CANCEL_CONDITION.set(condition)
    try:
        yield
    finally:
        _CANCEL_CONDITION.reset(token)


def raise_if_cancelled() -> None:
    """Raise `Cancelled` if the condition of the innermost `cancel_when` is true."""
    if _CANCEL_CONDITION.get()():
        raise Cancelled
