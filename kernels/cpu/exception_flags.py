"""Records the floating-point exceptions of a kernel call in flag bytes, at no cost in the kernel's loops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ..language import Function, Pointer
from ..targets.float_status import clear_float_exceptions, get_exception_masks, get_float_status

OVERFLOW_FLAG, UNDERFLOW_FLAG = FLAG_OPERANDS = ("overflow_flag", "underflow_flag")
"""The names of the optional operands that any kernel sets if one of its operations raises that exception."""


@contextmanager
def record_exceptions(function: Function, flags: Mapping[str, Pointer]) -> Iterator[None]:
    """Emit code around the body that sets each of `flags`, which are keyed by `FLAG_OPERANDS`, on its exception."""
    if not flags:
        yield
        return
    masks = dict(zip(FLAG_OPERANDS, get_exception_masks(function)))
    clear_float_exceptions(function, sum(masks[name] for name in flags))
    yield
    status = get_float_status(function)
    for name, flag in flags.items():
        with function.if_then((status & masks[name]).differs(0), is_unlikely=True):
            set_flag(flag)


def set_flag(flag: Pointer) -> None:
    """Emit code that sets the byte `flag`. Threads share its cache line, so it is written only if it is clear."""
    with flag.function.if_then(flag[0].equals(0)):
        flag[0] = 1
