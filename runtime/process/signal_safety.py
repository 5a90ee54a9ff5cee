"""Context managers that release their resource even if a signal handler raises an exception.

Python runs a pending handler on entry to any Python function and after any C call. A `with` statement therefore skips
its cleanup if the handler raises on entry to a Python `__exit__`, or, in Python 3.14, just after a C `__enter__`.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, ParamSpec

Parameters = ParamSpec("Parameters")
CleanupGenerator = Generator[None, None, None]


class _GeneratorContext(io.IOBase):
    """The inherited `__exit__` is a C function that calls `close`, so no handler runs before the generator resumes."""

    def __init__(self, generator: CleanupGenerator) -> None:
        self._generator = generator
        self.close = generator.close  # type: ignore[method-assign]

    def __enter__(self) -> Any:
        try:
            next(self._generator)
        except BaseException:
            self.close()
            raise


def signal_safe_contextmanager(
    function: Callable[Parameters, CleanupGenerator],
) -> Callable[Parameters, AbstractContextManager[Any]]:
    """Decorate `function` like `contextlib.contextmanager`, but always enter the `finally` clause of its `yield`.

    `function` must acquire its resource inside the `try` clause, and release it before calling any Python function.
    It does not receive the exceptions of the `with` block.
    """

    @wraps(function)
    def create_context(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> AbstractContextManager[Any]:
        return _GeneratorContext(function(*arguments, **keywords))

    return create_context


@signal_safe_contextmanager
def acquire_lock(lock: Any) -> CleanupGenerator:
    """Hold the re-entrant `lock` during the block. This replaces `with lock` in code that may run on the main thread.

    No public method tests ownership. tests/process/test_private_details.py checks the private `_is_owned`.
    """
    if lock._is_owned():
        yield
        return
    try:
        lock.acquire()
        yield
    finally:
        try:  # noqa: SIM105  A handler could run inside `suppress`.
            lock.release()
        except RuntimeError:  # `acquire` was interrupted.
            pass


@signal_safe_contextmanager
def call_on_exit(cleanup: Callable[[], object]) -> CleanupGenerator:
    """Call the idempotent function `cleanup` after the block, and again if a signal handler interrupts it."""
    try:
        yield
    finally:
        try:
            cleanup()
        except BaseException:
            cleanup()
            raise
