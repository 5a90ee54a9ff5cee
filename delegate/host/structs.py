"""Typed views of C structs, for machines with either pointer width.

The C declarations determine each layout. A class here lists the members that native code or a template accesses, under
their C names, and computing its layout checks them against those declarations.
"""

from __future__ import annotations

from functools import cache
from typing import Any, ClassVar, NamedTuple

from ...graph.tensor import I32, I64, U8, round_up
from ...kernels.structs import DataPointer, FunctionPointer, InlineStruct, Integer, PointerTo, Struct, StructLayout
from .abi import ffi

_PRIMITIVE_BYTES = {"int64_t": 8, "uint64_t": 8, "char": 1, "_Bool": 1}
"""The other primitive types that the declarations use have 4 bytes, or else the size of a pointer."""


class Member(NamedTuple):
    """The position of a member in a C struct, in bytes."""

    offset: int
    size: int
    is_word: bool
    """Whether the member has the size of a pointer on every machine."""


class Layout(NamedTuple):
    """The size and alignment of a C type in bytes, and its members if it is a struct."""

    size: int
    alignment: int
    members: dict[str, Member]


@cache
def compute_c_layout(c_type: Any, word_bytes: int) -> Layout:
    """Return the layout of the cffi type `c_type` on a machine with `word_bytes`-byte pointers.

    A scalar is aligned to its size, as on all supported machines.
    """
    if _is_word(c_type):
        return Layout(word_bytes, word_bytes, {})
    if c_type.kind == "array":
        element = compute_c_layout(c_type.item, word_bytes)
        return Layout(element.size * (c_type.length or 0), element.alignment, {})
    if c_type.kind == "primitive":
        size = _PRIMITIVE_BYTES.get(c_type.cname, 4)
        return Layout(size, size, {})
    end = 0
    alignment = 1
    members = {}
    for name, field in c_type.fields:
        member_layout = compute_c_layout(field.type, word_bytes)
        offset = round_up(end, member_layout.alignment)
        members[name] = Member(offset, member_layout.size, _is_word(field.type))
        end = offset + member_layout.size
        alignment = max(alignment, member_layout.alignment)
    return Layout(round_up(end, alignment), alignment, members)


def _is_word(c_type: Any) -> bool:
    return c_type.kind in ("pointer", "function") or c_type.cname in ("size_t", "uintptr_t")


class CStruct(Struct):
    """A struct with the layout of the cffi type `c_type`. A pointer or a `size_t` is read as a 64-bit value."""

    c_type: ClassVar[Any]

    @classmethod
    @cache
    def get_layout(cls, word_bytes: int) -> StructLayout:
        layout = compute_c_layout(cls.c_type, word_bytes)
        fields = {}
        for name, field in cls.get_fields().items():
            member = layout.members[name]
            if (8 if member.is_word else member.size) != field.size_bytes and not isinstance(field, InlineStruct):
                raise TypeError(f"{cls.__name__}.{name} has {field.size_bytes} bytes, but {member.size} bytes in C")
            fields[name] = (member.offset, member.size)
        return StructLayout(layout.size, fields)


class TfLiteAffineQuantization(CStruct):
    """Per-tensor or per-axis quantization parameters. Each array starts with its length."""

    c_type = ffi.typeof("Affine")
    scales = DataPointer(I32)
    """The float32 scales, as their bit patterns."""
    zero_points = DataPointer(I32)
    axis = Integer(I32)


class TfLiteBlockwiseQuantization(CStruct):
    """Blockwise quantization parameters. `scales` and `zero_points` are tensor indices."""

    c_type = ffi.typeof("Blockwise")
    scales = Integer(I32)
    zero_points = Integer(I32)
    block = Integer(I32)


class TfLiteBlockwiseQuantizationV2(CStruct):
    """Blockwise quantization parameters that start like the first version's, and whose `block_shape` has every axis."""

    c_type = ffi.typeof("BlockwiseV2")
    block_shape = DataPointer(I32)


class TfLiteFullyConnectedParams(CStruct):
    """The options of FULLY_CONNECTED. Older hosts lack these members."""

    c_type = ffi.typeof("FullyConnected")
    quant_spec = DataPointer()
    spec_bytes = Integer(I32)


class TfLiteCompositeParams(CStruct):
    """The options of STABLEHLO_COMPOSITE."""

    c_type = ffi.typeof("Composite")
    subgraph = Integer(I32)


class TfLiteVarHandleParams(CStruct):
    """The options of VAR_HANDLE."""

    c_type = ffi.typeof("Handle")
    container = DataPointer()
    name = DataPointer()


class TfLiteDimensionMetadata(CStruct):
    """The storage format of one dimension of a sparse tensor."""

    c_type = ffi.typeof("Level")
    is_compressed = Integer(I32)
    dense_size = Integer(I32)
    segments = DataPointer(I32)
    indices = DataPointer(I32)


class TfLiteSparsity(CStruct):
    """The storage format of a sparse tensor."""

    c_type = ffi.typeof("Sparsity")
    order = DataPointer(I32)
    blocked_axes = DataPointer(I32)
    levels = PointerTo(lambda: TfLiteDimensionMetadata)
    level_count = Integer(I32)


class TfLiteTensor(CStruct):
    """A tensor of the host. The host moves its tensors whenever it adds some, so a pointer to one is short-lived."""

    c_type = ffi.typeof("Tensor")
    type = Integer(I32)
    data = DataPointer()
    dims = DataPointer(I32)
    """The rank, followed by the extents."""
    allocation = Integer(I32)
    bytes = Integer(I64)
    owner = DataPointer()
    is_variable = Integer(U8)
    quantization_type = Integer(I32)
    quantization = DataPointer()
    sparsity = PointerTo(lambda: TfLiteSparsity)


class TfLiteNode(CStruct):
    """A node of the host. Each array of tensor indices starts with its length."""

    c_type = ffi.typeof("Node")
    inputs = DataPointer(I32)
    outputs = DataPointer(I32)
    intermediates = DataPointer(I32)
    temporaries = DataPointer(I32)
    user_data = DataPointer()
    builtin_data = DataPointer()
    custom_data = DataPointer()
    custom_bytes = Integer(I32)
    delegate = DataPointer()
    has_side_effect = Integer(U8)


class TfLiteRegistration(CStruct):
    """The kernel of a node. The host stores it directly after the node."""

    c_type = ffi.typeof("Registration")
    init = FunctionPointer(I64)
    free = FunctionPointer()
    prepare = FunctionPointer()
    invoke = FunctionPointer()
    builtin_code = Integer(I32)
    custom_name = DataPointer()
    version = Integer(I32)


class TfLiteDelegate(CStruct):
    """A delegate. `is_destroyed` and `relay`, which points to the `RuntimeTable`, follow the host's own members."""

    c_type = ffi.typeof("Delegate")
    Prepare = FunctionPointer()
    flags = Integer(I64)
    is_destroyed = Integer(I64)
    relay = DataPointer()


class TfLiteDelegateParams(CStruct):
    """The nodes, inputs and outputs of one partition."""

    c_type = ffi.typeof("Subset")
    nodes = DataPointer(I32)
    inputs = DataPointer(I32)
    outputs = DataPointer(I32)


class TfLiteContext(CStruct):
    """The host's interface to one subgraph."""

    c_type = ffi.typeof("Context")
    tensor_count = Integer(I64)
    GetExecutionPlan = FunctionPointer()
    tensors = PointerTo(lambda: TfLiteTensor)
    implementation = DataPointer()
    ResizeTensor = FunctionPointer()
    ReportError = FunctionPointer()
    AddTensors = FunctionPointer()
    GetNodeAndRegistration = FunctionPointer()
    ReplaceNodeSubsets = FunctionPointer()
    threads = Integer(I32)
    PreviewPartitioning = FunctionPointer()
    AcquireSubgraphContext = FunctionPointer()
    ReleaseSubgraphContext = FunctionPointer()
