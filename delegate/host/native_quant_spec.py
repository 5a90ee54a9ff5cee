"""Emits the native form of `quant_spec.has_quant_spec`, for an exported library, which has no Python."""

from __future__ import annotations

from ...compiler.cpu.codegen.library_builder import LibraryFunctionBuilder
from ...graph.tensor import I32, U8
from ...kernels.language import Pointer, Value
from .quant_spec import QUANT_SPEC_OFFSET

_LENGTH_BYTES = 4


def emit_quant_spec_check(builder: LibraryFunctionBuilder, options: Pointer) -> Value:
    """Return whether the FULLY_CONNECTED `options` have a `quant_spec`.

    An older host's struct is shorter, so the fields count only if they describe a FlatBuffers vector.
    """
    function = builder.function
    length_offset = QUANT_SPEC_OFFSET + function.word_dtype.itemsize
    has_spec = function.make_variable(0, I32)
    is_too_short = builder.call_libc("malloc_usable_size", options) < length_offset + _LENGTH_BYTES
    with function.if_then(~is_too_short):
        spec = (options + QUANT_SPEC_OFFSET).load_pointer(U8)
        length = (options + length_offset).cast(I32)[0]
        with function.if_then(~spec.is_null & (length > 0)):
            length_prefix = function.make_variable(0, I32)
            builder.copy_through_pipe(length_prefix, spec + -_LENGTH_BYTES, _LENGTH_BYTES)
            has_spec[0] = length_prefix[0].equals(length).cast(I32)
    return has_spec[0].differs(0)
