"""The records that only an exported library's native code reads, and the structs of its C interface."""

from __future__ import annotations

from ..delegate.host.structs import CStruct, TfLiteContext, TfLiteDelegate, TfLiteNode, TfLiteTensor
from ..delegate.native.records import (
    HOST_STRUCT_BYTES,
    BindingRecord,
    GrowableBuffer,
    PlanRecord,
    SnapshotRecord,
    WorkspaceRecord,
)
from ..delegate.native.template import ZEROED_SEGMENT
from ..graph.tensor import F32, I32, I64
from ..kernels.structs import DataPointer, InlineArray, InlineStruct, Integer, PointerTo, Struct
from ..runtime.records import PoolState, RunContext
from . import interface

CONSTANTS_SEGMENT, CODE_SEGMENT, DATA_SEGMENT = range(ZEROED_SEGMENT + 1, ZEROED_SEGMENT + 4)
"""The segments of a library that a template can point to. Their numbers follow those of an instance's own two."""
SEGMENT_BITS = 3
"""A relocation is the offset of a word in a template, shifted left by this many bits, plus the segment's number."""
MAX_OPERATOR_CODES = 256
MESSAGE_BYTES = 1024


# The records in the constants segment. No loader writes to it, so they hold offsets from its start, not pointers.


class LibraryHeader(Struct):
    """The start of the constants segment."""

    variants_offset = Integer()
    variant_count = Integer()
    fingerprints_offset = Integer()
    subgraph_count = Integer()
    option_sizes_offset = Integer()
    marked_tensor = Integer()
    """The index of a tensor in the main subgraph whose `owner` can identify the interpreter's instance."""
    thread_count = Integer()
    signature_count = Integer()
    frame_count = Integer()
    cpu_message_offset = Integer()
    model_message_offset = Integer()
    weights_message_offset = Integer()


class TemplateRecord(Struct):
    """The contents and relocations from which the library creates an instance."""

    contents_offset = Integer()
    contents_bytes = Integer()
    zeroed_bytes = Integer()
    relocations_offset = Integer()
    relocation_count = Integer()


class VariantRecord(Struct):
    """The model as compiled for one target."""

    name_offset = Integer()
    feature_mask = Integer()
    """A bit for each CPU feature that the target needs."""
    ranks = InlineArray(I64, 2)
    """The target's rank on an out-of-order core and on an in-order core. The lowest rank is the best."""
    delegate_template = InlineStruct(TemplateRecord)
    strict_delegate_template = InlineStruct(TemplateRecord)
    standalone_template = InlineStruct(TemplateRecord)


class FingerprintRecord(Struct):
    """The digests of one subgraph."""

    structure_digest = Integer()
    weights_digest = Integer()
    is_exported = Integer()
    quant_spec_nodes_offset = Integer()
    """The offset of an int32 array of node indices that starts with its length."""


# The records of an instance.


class TensorReference(Struct):
    """A tensor of any subgraph."""

    subgraph_index = Integer()
    tensor_index = Integer()


class SnapshotGroup(Struct):
    """Snapshots of `count` constants."""

    tensors = PointerTo(lambda: TensorReference)
    snapshots = PointerTo(lambda: SnapshotRecord)
    count = Integer()
    memory = DataPointer()
    """Null unless the constants have been copied."""


class StateRecord(Struct):
    """Memory that a reset sets to `initial_value`, or to `fill_byte` if that is null."""

    memory = DataPointer()
    size_bytes = Integer()
    initial_value = DataPointer()
    fill_byte = Integer()


class InstanceRecord(WorkspaceRecord):
    """The state of one interpreter or one caller of the C interface. It is the workspace of its bindings."""

    pool = PointerTo(lambda: PoolState)
    thread_count = Integer()
    parallel_contexts = DataPointer(I64)
    """The addresses of the `RunContext`s whose programs can use the pool."""
    parallel_count = Integer()
    buffers = DataPointer(I64)
    """The addresses of all the instance's `GrowableBuffer`s."""
    buffer_count = Integer()
    states = PointerTo(lambda: StateRecord)
    state_count = Integer()
    status = Integer()
    message = DataPointer()
    delegate = PointerTo(lambda: DelegateRecord)
    main_context = PointerTo(lambda: TfLiteContext)
    next = PointerTo(lambda: InstanceRecord)
    """The next element of the library's list of the instances that belong to delegates."""
    node_count = Integer()
    """The number of the host's nodes that use the instance."""
    has_variables = Integer()
    requested_thread_count = Integer()
    subgraphs = PointerTo(lambda: SubgraphRecord)
    has_warned = Integer()
    is_strict = Integer()
    is_standalone = Integer()
    signatures = PointerTo(lambda: SignatureRecord)
    frames = PointerTo(lambda: FrameRecord)
    has_changed_weights = Integer()
    live_constants = InlineStruct(SnapshotGroup)
    packed_constants = InlineStruct(SnapshotGroup)


class ExportedBindingRecord(BindingRecord):
    """The binding of a partition, or of one of its phases."""

    fallback_plan = PointerTo(lambda: PlanRecord)
    """The plan that runs on the host's kernels, or null."""
    float32_plan = PointerTo(lambda: PlanRecord)
    """The first of the plans that replace the float16 ones after a run that is out of range, or null."""
    node_indices = DataPointer(I64)
    partition_key = Integer()
    must_match_at_claim = Integer()
    """Whether the inputs have their final shapes when the partition is claimed."""
    live_snapshot_count = Integer()
    in_place_constants = DataPointer(I64)
    """The indices of the constants that the programs read from the model."""
    in_place_count = Integer()

    @property
    def instance(self) -> InstanceRecord:
        return self.workspace.cast(InstanceRecord)


class ExportedPlanRecord(PlanRecord):
    """A plan with the addresses of the messages for its program's statuses."""

    error_messages = DataPointer(I64)


class TensorAdjustment(Struct):
    """A change to the type or the allocation of a host tensor. A field of zero leaves that property unchanged."""

    tensor_index = Integer()
    type = Integer()
    allocation = Integer()


class SubgraphRecord(Struct):
    """What the library claims of one subgraph. The int32 arrays start with their length."""

    claimed_nodes = DataPointer(I32)
    declined_message = DataPointer()
    """Null, or a description of the nodes that are left to the host."""
    partitions = DataPointer(I64)
    """The address of the `ExportedBindingRecord` of each partition's first phase."""
    partition_count = Integer()
    adjustments = PointerTo(lambda: TensorAdjustment)
    adjustment_count = Integer()
    ordered_nodes = DataPointer(I32)
    """The nodes whose order the host must preserve."""


class DelegateRecord(Struct):
    """The result of `tflite_plugin_create_delegate`."""

    host_struct = InlineStruct(TfLiteDelegate, reserved_bytes=HOST_STRUCT_BYTES)
    variant = PointerTo(lambda: VariantRecord)
    thread_count = Integer()
    """-1 to use the interpreter's thread count."""
    is_strict = Integer()
    last_warning = DataPointer()
    verified_host = DataPointer()
    """The `GetExecutionPlan` of the last host whose structs passed the layout check."""


# The structs of the C interface, and the records that implement it.


class NeonliteSignature(CStruct):
    """The C interface's description of a signature."""

    c_type = interface.SIGNATURE
    name = DataPointer()
    input_count = Integer(I32)
    output_count = Integer(I32)


class NeonliteTensor(CStruct):
    """The C interface's description of an input or an output."""

    c_type = interface.TENSOR
    name = DataPointer()
    shape = DataPointer(I32)
    bytes = Integer(I64)
    scales = DataPointer(F32)
    type = Integer(I32)
    rank = Integer(I32)
    scale_count = Integer(I32)
    zero_point = Integer(I32)
    quantized_axis = Integer(I32)
    is_dynamic = Integer(I32)
    open_axes = Integer(I32)


class NeonliteBuffer(CStruct):
    """A caller's memory for one input or output."""

    c_type = interface.BUFFER
    data = DataPointer()
    bytes = Integer(I64)


class NeonliteArea(CStruct):
    """A rectangle of pixels."""

    c_type = dict(interface.FRAME.fields or ())["source"].type
    x = Integer(I32)
    y = Integer(I32)
    width = Integer(I32)
    height = Integer(I32)


class NeonliteFrame(CStruct):
    """The C interface's description of a camera frame format."""

    c_type = interface.FRAME
    format = DataPointer()
    bytes = Integer(I64)
    width = Integer(I32)
    height = Integer(I32)
    stride = Integer(I32)
    signature = Integer(I32)
    input = Integer(I32)
    source = InlineStruct(NeonliteArea)
    target = InlineStruct(NeonliteArea)


class GraphRecord(Struct):
    """A subgraph that runs without a host, with the structs that a host would have for it."""

    context = PointerTo(lambda: TfLiteContext)
    node = PointerTo(lambda: TfLiteNode)
    unsupported_reason = DataPointer()
    """Null unless the subgraph needs a host."""
    is_prepared = Integer()
    may_alias = Integer()
    """Whether an output's buffer may overlap an input's."""


class SignatureTensorRecord(Struct):
    """An input or an output of a signature."""

    description = PointerTo(lambda: NeonliteTensor)
    tensor = PointerTo(lambda: TfLiteTensor)


class SignatureRecord(Struct):
    """A signature, and the subgraph that it runs."""

    description = PointerTo(lambda: NeonliteSignature)
    graph = PointerTo(lambda: GraphRecord)
    inputs = PointerTo(lambda: SignatureTensorRecord)
    outputs = PointerTo(lambda: SignatureTensorRecord)


class TensorStorage(Struct):
    """The target of a tensor's `owner` when the model runs without a host."""

    element_bytes = Integer()
    buffer = InlineStruct(GrowableBuffer)


class BorderRecord(Struct):
    """A range of an input's bytes that lies outside the image, and its contents."""

    offset = Integer()
    size_bytes = Integer()
    source = DataPointer()


class FrameRecord(Struct):
    """The program that converts one camera frame format to an input."""

    description = PointerTo(lambda: NeonliteFrame)
    input_bytes = Integer()
    element_bytes = Integer()
    context = PointerTo(lambda: RunContext)
    image_offset = Integer()
    """The offset in bytes of the image's first pixel in the input."""
    borders = PointerTo(lambda: BorderRecord)
    border_count = Integer()
    max_frame_bytes = Integer()
    """Zero if a frame's buffer may have any length."""
