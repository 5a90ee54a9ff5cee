"""Builds the template of an instance that runs through the C interface, with the structs that a host would provide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compiler.cpu.samplers import Area, SamplingPlan
from ..converter.model import ModelTensor
from ..delegate.host import abi
from ..delegate.host.structs import TfLiteContext, TfLiteTensor
from ..graph.tensor import F32, I8, I32, MAX_RANK, U8, Array
from ..runtime.memory import ALIGNMENT
from .image import LibraryTemplate
from .instance_builder import InstanceBuilder
from .records import (
    BorderRecord,
    FrameRecord,
    GraphRecord,
    NeonliteFrame,
    NeonliteSignature,
    NeonliteTensor,
    SignatureRecord,
    SignatureTensorRecord,
    TensorStorage,
)
from .signatures import ModelSignature, SignatureTensor

_BORDER_CHUNK_BYTES = 12 * 1024
"""A multiple of the size of any pixel, so that a long border is one chunk repeated, which is stored once."""


class FrameConversion(NamedTuple):
    """A camera frame format, and the preprocessing that turns such a frame into a model input."""

    format: str
    width: int
    height: int
    stride: int
    frame_bytes: int
    max_frame_bytes: int
    """The limit on a frame's buffer, or 0 for none. A longer buffer in a planar format means padded planes."""
    signature_index: int
    input_index: int
    source_area: Area
    target_area: Area
    sampling: SamplingPlan
    image_offset_bytes: int
    """The offset in the input of the first pixel that `sampling` writes."""
    border_values: Array
    """An array of the input's shape and type, which holds the values wherever `is_border` is true."""
    is_border: Array


class _GraphRecords(NamedTuple):
    """A subgraph's record, and the struct of each tensor that its programs share with the caller, by tensor index."""

    graph: GraphRecord
    tensors: dict[int, TfLiteTensor]


def build_standalone_template(
    builder: InstanceBuilder, signatures: Sequence[ModelSignature], frames: Sequence[FrameConversion], thread_count: int
) -> LibraryTemplate:
    """Return the template that runs `signatures` and converts `frames`. A `thread_count` of 0 selects the default."""
    template, instance = builder.template, builder.instance
    graphs: dict[object, _GraphRecords] = {}
    first_signature = template.add_struct(SignatureRecord, len(signatures))
    for index, signature in enumerate(signatures):
        input_indices = frozenset(entry.tensor.index for entry in signature.inputs)
        output_indices = frozenset(entry.tensor.index for entry in signature.outputs)
        key = (signature.subgraph_index, input_indices, output_indices)
        if key not in graphs:  # Signatures that differ only in their names share their state.
            graphs[key] = _add_graph(builder, signature)
        description = template.add_struct(NeonliteSignature)
        description.name = builder.constants.add_string(signature.name)
        description.input_count = len(signature.inputs)
        description.output_count = len(signature.outputs)
        record = first_signature + index
        record.description = description
        record.graph = graphs[key].graph
        record.inputs = _add_signature_tensors(builder, signature.inputs, graphs[key].tensors)
        record.outputs = _add_signature_tensors(builder, signature.outputs, graphs[key].tensors)
    first_frame = template.add_struct(FrameRecord, len(frames))
    for index, frame in enumerate(frames):
        _fill_frame(builder, first_frame + index, frame)
    instance.signatures = first_signature
    instance.frames = first_frame
    instance.is_standalone = True
    instance.requested_thread_count = thread_count
    return builder.finish()


def _add_graph(builder: InstanceBuilder, signature: ModelSignature) -> _GraphRecords:
    """Add the context, tensors and node that run the subgraph of `signature`."""
    template, compiled = builder.template, builder.variant.subgraphs[signature.subgraph_index]
    phases = [] if compiled.host_required_reason else compiled.phases
    inputs = {entry.tensor.index: entry.tensor for entry in signature.inputs}
    outputs = {entry.tensor.index: entry.tensor for entry in signature.outputs}
    operands = (index for spec, *_ in phases for index in (*spec.inputs, *spec.outputs))
    tensors = {index: compiled.subgraph.tensors[index] for index in operands} | inputs | outputs
    computed = {index for spec, *_ in phases for index in spec.outputs if not tensors[index].is_variable}
    # The caller supplies memory for the signature's tensors. Other computed tensors allocate their own.
    allocations = {index: abi.ARENA if index in outputs else abi.DYNAMIC for index in computed}
    allocations |= dict.fromkeys(inputs, abi.CUSTOM)

    first_tensor = template.add_struct(TfLiteTensor, len(tensors))
    context_indices = {index: context_index for context_index, index in enumerate(tensors)}
    structs = {index: first_tensor + context_indices[index] for index in tensors}
    for index, tensor in tensors.items():
        _fill_tensor(builder, structs[index], tensor, allocations.get(index))
    context = template.add_struct(TfLiteContext)
    context.tensors = first_tensor
    context.implementation = builder.instance
    context.ResizeTensor = builder.get_function("resize_tensor")
    graph = template.add_struct(GraphRecord)
    graph.context = context
    graph.may_alias = computed >= outputs.keys()
    if phases:
        first_phase, *_ = builder.add_partition(compiled.subgraph, phases, context_indices.__getitem__)
        graph.node = builder.add_node(first_phase.binding)
    if compiled.host_required_reason:
        graph.unsupported_reason = builder.constants.add_string(compiled.host_required_reason)
    return _GraphRecords(graph, structs)


def _fill_tensor(builder: InstanceBuilder, struct: TfLiteTensor, tensor: ModelTensor, allocation: int | None) -> None:
    """Describe `tensor` in `struct`. If `allocation` is None, the tensor is a constant or a persistent state."""
    template = builder.template
    element_bytes = tensor.dtype.itemsize if tensor.dtype is not None else 0
    size_bytes = math.prod(tensor.shape) * element_bytes
    storage = template.add_struct(TensorStorage)
    storage.element_bytes = element_bytes
    template.register_buffer(storage.buffer)
    if allocation is not None:
        struct.allocation = allocation
    elif tensor.read:
        struct.allocation = abi.CONSTANT
        struct.data = builder.constants.add(tensor.read())
    else:
        memory = template.add_zeros(size_bytes, ALIGNMENT)
        struct.allocation = abi.PERSISTENT
        struct.data = memory
        zero_point = tensor.zero_points[0] if tensor.dtype == I8 and tensor.zero_points else 0
        builder.add_state(memory, size_bytes, fill_byte=zero_point % 256)
    struct.type = abi.TYPE_NAMES.index(tensor.type_name)
    # The padding lets a resize increase the rank in place.
    struct.dims = template.add_bytes(np.array([len(tensor.shape), *tensor.shape, *[0] * MAX_RANK], I32).tobytes())
    struct.bytes = size_bytes
    struct.owner = storage
    struct.is_variable = tensor.is_variable


def _add_signature_tensors(
    builder: InstanceBuilder, entries: Sequence[SignatureTensor], structs: dict[int, TfLiteTensor]
) -> SignatureTensorRecord:
    """Add a record for each of `entries`, which are a signature's inputs or its outputs. Return the first."""
    template = builder.template
    first_record = template.add_struct(SignatureTensorRecord, len(entries))
    for index, (name, tensor, dynamic_axes) in enumerate(entries):
        description = template.add_struct(NeonliteTensor)
        description.name = builder.constants.add_string(name)
        description.type = abi.TYPE_NAMES.index(tensor.type_name)
        description.quantized_axis = tensor.quantized_axis
        description.open_axes = sum(1 << axis for axis in dynamic_axes)
        if tensor.dtype is not None and tensor.dtype.kind in "iu" and any(tensor.scales):
            description.scales = template.add_constant(np.array(tensor.scales, F32))
            description.scale_count = len(tensor.scales)
            description.zero_point = tensor.zero_points[0] if tensor.zero_points else 0
        record = first_record + index
        record.description = description
        record.tensor = structs[tensor.index]
    return first_record


def _fill_frame(builder: InstanceBuilder, record: FrameRecord, frame: FrameConversion) -> None:
    """Compile the preprocessing of `frame`, and describe it in `record`."""
    template, constants = builder.template, builder.constants
    description = template.add_struct(NeonliteFrame)
    description.format = constants.add_string(frame.format)
    description.bytes = frame.frame_bytes
    description.width, description.height, description.stride = frame.width, frame.height, frame.stride
    description.signature = frame.signature_index
    description.input = frame.input_index
    for struct, area in ((description.source, frame.source_area), (description.target, frame.target_area)):
        struct.x, struct.y, struct.width, struct.height = area
    program = frame.sampling.load_or_compile(builder.variant.options.settings).program
    tables = [constants.add(table) for table in frame.sampling.tables.values()]
    # Each call supplies the first two externals: the model's input and the frame.
    record.context = builder.add_program(program, [0, 0, *tables]).context
    record.description = description
    record.input_bytes = frame.border_values.nbytes
    record.element_bytes = frame.border_values.itemsize
    record.image_offset = frame.image_offset_bytes
    record.max_frame_bytes = frame.max_frame_bytes

    chunks = _split_borders(frame)
    first_border = template.add_struct(BorderRecord, len(chunks))
    for index, (offset, contents) in enumerate(chunks.items()):
        border = first_border + index
        border.offset = offset
        border.size_bytes = len(contents)
        border.source = constants.add(contents)
    record.borders = first_border
    record.border_count = len(chunks)


def _split_borders(frame: FrameConversion) -> dict[int, Array]:
    """Return the border bytes of `frame` in chunks of up to `_BORDER_CHUNK_BYTES`, by their offset in the input."""
    contents = frame.border_values.reshape(-1).view(U8)
    edges = np.flatnonzero(np.diff(frame.is_border.reshape(-1), prepend=False, append=False))
    chunks = {}
    for start, end in (edges * frame.border_values.itemsize).reshape(-1, 2).tolist():
        for offset in range(start, end, _BORDER_CHUNK_BYTES):
            chunks[offset] = contents[offset : min(offset + _BORDER_CHUNK_BYTES, end)]
    return chunks
