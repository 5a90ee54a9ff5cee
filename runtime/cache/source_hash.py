"""Identifies this copy of NeonLite, so that code which another version generated is never run."""

from __future__ import annotations

import hashlib
import marshal
import os
import sys
from contextlib import suppress
from functools import cache

PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
"""The directory that contains the subpackages, in a checkout as in a wheel."""
_HASHED_PACKAGES = ("graph", "kernels", "compiler", "runtime", "converter", "delegate", "export")
"""The subpackages that can affect generated code."""
_MEMO_PATH = os.path.join(os.path.dirname(__file__), "__pycache__", "source_hash")
"""Reading every source file is a tenth of a warm start, so the hash is saved beside the bytecode, on the same terms."""


@cache
def get_source_hash() -> str:
    """Return a hash of the source files that can affect generated code."""
    sources = sorted(source for name in _HASHED_PACKAGES for source in _list_sources(os.path.join(PACKAGE_ROOT, name)))
    if not sources:  # A frozen program has its modules inside the executable.
        status = os.stat(sys.executable)
        return f"{sys.executable} {status.st_size} {status.st_mtime_ns}"
    stamp = hashlib.sha256(marshal.dumps(sources, 2)).hexdigest()
    with suppress(OSError, ValueError), open(_MEMO_PATH) as memo:
        saved_stamp, source_hash, _ = memo.read().split("\n")
        if saved_stamp == stamp:
            return source_hash
    digest = hashlib.sha256()
    for path, _ in sources:
        with open(path, "rb", buffering=0) as file:
            digest.update(file.readall())
    if not sys.dont_write_bytecode:
        with suppress(OSError), open(_MEMO_PATH, "w") as memo:
            memo.write(f"{stamp}\n{digest.hexdigest()}\n")
    return digest.hexdigest()


def _list_sources(directory: str) -> list[tuple[str, int]]:
    """Return the path of each Python file under `directory`, with its change time, which any write advances.

    `os.walk` would skip an unreadable directory, and so change the hash.
    """
    try:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return []
    try:
        names = os.listdir(descriptor)
        sources = [
            (f"{directory}/{name}", os.stat(name, dir_fd=descriptor).st_ctime_ns)
            for name in names
            if name.endswith(".py")
        ]
    finally:
        os.close(descriptor)
    for name in names:
        if "." not in name and name != "__pycache__":
            sources += _list_sources(f"{directory}/{name}")
    return sources
