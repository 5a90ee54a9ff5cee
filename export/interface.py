"""The C interface of an exported library: its version, its types, its status codes and its header."""

from __future__ import annotations

from pathlib import Path

import cffi
import jinja2

VERSION = 1
"""Programs are compiled against the header, so any change to a type or a function needs a new version."""

_TYPE_DECLARATIONS = Path(__file__).with_name("interface.h").read_text("utf-8")
_ffi = cffi.FFI()
_ffi.cdef(_TYPE_DECLARATIONS)

SIGNATURE, TENSOR, BUFFER, FRAME = (
    _ffi.typeof(f"neonlite_{name}") for name in ("signature", "tensor", "buffer", "frame")
)
OK, BAD_ARGUMENT, BAD_BUFFER, UNSUPPORTED_SHAPE, RUN_FAILED, NO_MEMORY, UNSUPPORTED_CPU, NEEDS_HOST = range(8)


def render_header(prefix: str) -> str:
    """Return the C header of a library whose function names start with `prefix`."""
    template = jinja2.Template(Path(__file__).with_name("header.h").read_text("utf-8"), keep_trailing_newline=True)
    return str(template.render(prefix=prefix, version=VERSION, types=_TYPE_DECLARATIONS))
