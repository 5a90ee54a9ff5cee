"""Keeps the host's notices out of the examples' output."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def hide_host_notices() -> Iterator[None]:
    """Drop the lines that start with "INFO: " from standard error, and write all others when the block ends.

    An `Interpreter` has no log level. It announces XNNPACK, from C++, when it first allocates a model with a node
    that no delegate has taken.
    """
    with tempfile.TemporaryFile() as log, open(os.dup(2), "wb") as original:
        sys.stderr.flush()
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original.fileno(), 2)
            log.seek(0)
            original.writelines(line for line in log if not line.startswith(b"INFO: "))
