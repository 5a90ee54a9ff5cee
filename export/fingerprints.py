"""Computes the digests by which a library recognizes its model, by running the native code that the library runs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ..converter.opcodes import OPERATOR_NAMES
from ..converter.operators import OPERATORS
from ..converter.output_types import TYPE_FROM_OPTIONS
from ..delegate.host import abi
from ..graph.tensor import U8, Array
from .native.fingerprints import FINGERPRINT_ROUTINES
from .records import MAX_OPERATOR_CODES

_SUBGRAPH_INDEX_BYTES = {abi.IF: 8, abi.WHILE: 8, abi.CALL_ONCE: 4}
"""The size of the subgraph indices at the start of each control-flow operator's options."""


def compute_option_sizes() -> Array:
    """Return the number of bytes that the converter reads from the options of each builtin operator, by its code."""
    sizes = np.zeros(MAX_OPERATOR_CODES, U8)
    for code, name in enumerate(OPERATOR_NAMES):
        layout_bytes = OPERATORS[name].option_layout.size if name in OPERATORS else 0
        output_type_bytes = 4 if name in TYPE_FROM_OPTIONS else 0
        sizes[code] = max(layout_bytes, output_type_bytes, _SUBGRAPH_INDEX_BYTES.get(code, 0))
    return sizes


def compute_fingerprint(context: Any, cache_directory: Path | None) -> tuple[int, int]:
    """Return the digests of the structure and of the weights of the host's subgraph `context`."""
    addresses = FINGERPRINT_ROUTINES.load_addresses(cache_directory)
    hash_structure = abi.ffi.cast("int (*)(Context *, int64_t *, uintptr_t)", addresses["structure"])
    hash_weights = abi.ffi.cast("int (*)(Context *, int64_t *)", addresses["weights"])
    option_sizes = compute_option_sizes()
    digests = abi.ffi.new("int64_t[2]")
    hash_structure(context, digests, option_sizes.ctypes.data)
    hash_weights(context, digests + 1)
    return digests[0], digests[1]
