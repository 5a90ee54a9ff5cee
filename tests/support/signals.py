"""Raises an exception from a signal handler while NeonLite is running."""

import gc
import signal
import sys
import time


class SignalHandlerError(Exception):
    """An application-defined exception that a signal handler raises."""

    pass


def run_with_interrupt(work, seconds, exception_type):
    """Call `work`, and raise `exception_type` from a signal handler after `seconds`.

    Assert that the same exception object propagates. Return whether `work` was interrupted before it returned.
    """
    exceptions, results = [], []

    def raise_exception(_, frame):
        exceptions.append(exception_type(f"from the handler, in {frame}"))
        raise exceptions[0]

    def handle_unraisable(failure):  # The host's own `Delegate.__del__` fails if its `__init__` has not ended.
        if failure.exc_type is not AttributeError:
            sys.__unraisablehook__(failure)

    # Python ignores an exception that is raised in `__del__`, which the host's classes define, so nothing is freed.
    gc.disable()
    sys.unraisablehook = handle_unraisable
    signal.signal(signal.SIGALRM, raise_exception)
    try:
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6))
        results.append(work())
        while not exceptions:
            time.sleep(0.001)
    except BaseException as error:
        if not exceptions or error is not exceptions[0]:
            raise
    else:
        raise AssertionError(f"{exceptions[0]!r} was lost, after {seconds} seconds")
    finally:
        gc.enable()
    return not results
