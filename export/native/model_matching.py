"""Native code that checks whether an interpreter has the model from which the library was exported."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ...converter.opcodes import OPERATOR_NAMES
from ...delegate.host import abi
from ...delegate.host.native_quant_spec import emit_quant_spec_check
from ...delegate.host.native_subgraphs import iter_nodes
from ...delegate.host.structs import TfLiteContext
from ...graph.tensor import I32
from ...kernels.language import Value
from ...kernels.native_functions import define_native_function, iter_elements, iter_int_array
from ..records import FingerprintRecord
from .builder import ExportBuilder
from .fingerprints import hash_structure, hash_weights

_FULLY_CONNECTED = OPERATOR_NAMES.index("FULLY_CONNECTED")


@define_native_function("get_subgraph_context")
def get_subgraph_context(builder: ExportBuilder, context: TfLiteContext, subgraph_index: Value) -> None:
    """Return the context of subgraph `subgraph_index` in the model of `context`, or null if there is none."""
    with _acquire_subgraph(builder, context, subgraph_index) as subgraph:
        pass
    builder.function.emit_return(subgraph)


@define_native_function("find_model_mismatch")
def find_model_mismatch(builder: ExportBuilder, context: TfLiteContext) -> None:
    """Return null if the interpreter of `context` has the library's model, and otherwise a message."""
    function, header, constants = builder.function, builder.header, builder.constants_segment
    model_message = constants + header.model_message_offset
    weights_message = constants + header.weights_message_offset
    builder.return_if(builder.call(get_subgraph_context, context, header.subgraph_count).differs(0), model_message)
    digest = function.make_variable(0)
    for subgraph_index, fingerprint in iter_fingerprints(builder):
        with _acquire_subgraph(builder, context, subgraph_index) as subgraph, function.if_then(~subgraph.is_null):
            builder.call(hash_structure, subgraph, digest, constants + header.option_sizes_offset)
        builder.return_if(subgraph.is_null | digest[0].differs(fingerprint.structure_digest), model_message)
    for subgraph_index, fingerprint in iter_fingerprints(builder):
        with _acquire_subgraph(builder, context, subgraph_index) as subgraph:
            builder.call(hash_weights, subgraph, digest)
        builder.return_if(digest[0].differs(fingerprint.weights_digest), weights_message)
    for subgraph_index, fingerprint in iter_fingerprints(builder):
        with _acquire_subgraph(builder, context, subgraph_index) as subgraph:
            has_new_spec = builder.call(has_new_quant_spec, subgraph, fingerprint).differs(0)
        builder.return_if(has_new_spec, model_message)


@define_native_function("has_new_quant_spec")
def has_new_quant_spec(builder: ExportBuilder, context: TfLiteContext, fingerprint: FingerprintRecord) -> None:
    """Return 1 if a FULLY_CONNECTED node of `context` has a `quant_spec` that `fingerprint` does not list.

    The field cannot be part of a digest, which is the same on every host, since older hosts neither parse nor obey it.
    """
    function = builder.function
    exported_nodes = (builder.constants_segment + fingerprint.quant_spec_nodes_offset).cast(I32)
    for node_index, node, registration in iter_nodes(context):
        options = node.builtin_data
        with function.if_then(registration.builtin_code.equals(_FULLY_CONNECTED) & ~options.is_null):
            match_count = function.make_variable(0, I32)
            for _, exported_index in iter_int_array(exported_nodes):
                match_count[0] += exported_index.equals(node_index).cast(I32)
            builder.return_if(match_count[0].equals(0) & emit_quant_spec_check(builder, options), 1)


NATIVE_FUNCTIONS = (get_subgraph_context, find_model_mismatch, has_new_quant_spec)


def iter_fingerprints(builder: ExportBuilder) -> Iterator[tuple[Value, FingerprintRecord]]:
    """Emit a loop over the exported model's subgraphs. Yield each one's index and fingerprint."""
    header = builder.header
    return iter_elements(
        FingerprintRecord(builder.constants_segment + header.fingerprints_offset), header.subgraph_count
    )


@contextmanager
def _acquire_subgraph(builder: ExportBuilder, context: TfLiteContext, subgraph_index: Value) -> Iterator[TfLiteContext]:
    """Acquire the context of subgraph `subgraph_index` during the body. It is null if there is no such subgraph."""
    function = builder.function
    context_slot = function.make_variable(0)
    # The host reports a missing subgraph as an error, which it would retain. So its reporter becomes a no-op.
    reporter_address = context.ReportError.address
    context.ReportError = builder.get_libc_callee("getpid")
    status = context.AcquireSubgraphContext(context, subgraph_index.cast(I32), context_slot)
    context.ReportError = reporter_address
    subgraph = TfLiteContext.from_address(status.equals(abi.OK).select(context_slot[0], 0))
    yield subgraph
    with function.if_then(~subgraph.is_null):
        context.ReleaseSubgraphContext(context, subgraph_index.cast(I32))
