"""Records each time that NeonLite leaves work to the host, so that conftest.py can fail a test that does not expect it.

The host's results are correct, so a comparison of values cannot detect a delegate that has failed or claimed nothing.
"""

import logging
import os
import re

from neonlite.graph.tensor import UnsupportedError

MARKERS = {
    "internal_failure": ("expects an exception inside NeonLite", r"NeonLite (has failed|could not compile it)"),
    "nothing_delegated": (
        "expects a subgraph of which no node is delegated",
        r"(?<!\d)0 of [1-9]\d* nodes delegated|the model stays with the host",
    ),
    "falls_back": ("expects claimed nodes to run on the host's kernels", r"runs? on the host's kernels"),
}
"""For each pytest marker: its description, and the pattern of the log messages that it allows."""


def get_required_marker(message):
    """Return the first marker whose pattern matches `message`, or None."""
    return next((marker for marker, (_, pattern) in MARKERS.items() if re.search(pattern, message)), None)


def find_unexpected_messages(messages, markers):
    """Return `(marker, message)` for each message that requires a marker which is not in `markers`."""
    if "internal_failure" in markers:  # An internal failure leaves nodes to the host.
        return []
    required = ((get_required_marker(message), message) for message in messages)
    return [(marker, message) for marker, message in required if marker and marker not in markers]


def write_to_stderr(message):
    os.write(2, f"fallback audit: {message}\n".encode())


def install_audit(record_message=write_to_stderr):
    """Call `record_message` with each message of the `neonlite` logger that requires a marker.

    The logger's methods are wrapped, since a handler or a lower level would change the output that tests assert on.
    A forked child writes its messages to stderr. Only the first call in a process has an effect.
    """
    logger, process_id = logging.getLogger("neonlite"), os.getpid()

    def wrap_method(method):
        def log_and_record(template, *arguments, stacklevel=1, **options):
            method(template, *arguments, stacklevel=stacklevel + 1, **options)
            message = template % arguments if arguments else template
            error = options.get("exc_info")
            if isinstance(error, Exception) and not isinstance(error, UnsupportedError):
                message = f"NeonLite has failed: {error!r} ({message})"
            if not get_required_marker(message):
                return
            if os.getpid() == process_id:
                record_message(message)
            else:
                write_to_stderr(message)

        return log_and_record

    for name in {"debug", "info", "warning", "error"} - vars(logger).keys():
        setattr(logger, name, wrap_method(getattr(logger, name)))


def assert_fully_delegated(delegate):
    """Assert that generated code runs every node of the last interpreter that was created with `delegate`."""
    report = delegate.report()
    assert report.nodes and all(node.delegated and not node.fallbacks for node in report.nodes), report
