"""Exports a model file as a shared library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from ..compiler.cpu.codegen.shared_library import SharedLibrary, compute_constants_address
from ..compiler.settings import Settings
from ..delegate.host import abi
from ..delegate.host.identity import get_tensor_table
from ..delegate.host.nested_subgraphs import acquire_subgraph
from ..delegate.host.quant_spec import has_quant_spec
from ..delegate.host.reader import get_operator_name
from ..delegate.host.subgraph import Subgraph
from ..delegate.host.verification import verify_host
from ..delegate.options import Options
from ..delegate.visitor import SubgraphVisitor
from ..graph.tensor import I32, U8, require
from ..kernels.structs import RECORD_WORD_BYTES
from ..kernels.targets import rank_targets
from ..runtime.cache.disk_cache import trim_cache
from .delegate_template import build_delegate_template
from .fingerprints import compute_fingerprint, compute_option_sizes
from .image import Segment
from .instance_builder import InstanceBuilder
from .native import c_api, external_delegate
from .native.builder import CONSTANTS_SYMBOL
from .native.cpu_detection import get_feature_mask
from .native.linking import build_native_code
from .records import CONSTANTS_SEGMENT, FingerprintRecord, LibraryHeader, VariantRecord
from .signatures import ModelSignature, count_subgraphs, read_signatures
from .standalone_template import FrameConversion, build_standalone_template
from .variants import ExampleInputs, Variant, compile_delegate_variant, compile_variant


class ExportRequest(NamedTuple):
    """The arguments of an export."""

    model_path: Path
    library_path: Path
    prefix: str
    """The prefix of the function names of the C interface."""
    options: Sequence[Options]
    """The options for each target."""
    examples: ExampleInputs
    plan_frames: Callable[[Sequence[ModelSignature], Settings], Sequence[FrameConversion]] = lambda *_: ()
    """Returns the camera frame conversions for one target."""


class ExportSummary(NamedTuple):
    """What a library can run, on its first target."""

    node_count: int
    delegated_count: int
    host_required_reasons: dict[str, str]
    """For each signature name, the reason that it cannot run without a host, or "" if it can."""


class _TargetBuild(NamedTuple):
    """The compiled forms of the model for one target."""

    variant: Variant
    """The form that runs without a host, and as a delegate if the fallback is disabled."""
    delegate_variant: Variant
    frames: Sequence[FrameConversion]


def write_library(request: ExportRequest) -> ExportSummary:
    """Compile the model of `request` and write its library. Nothing is written if that fails."""
    architectures = sorted({options.settings.target.machine for options in request.options})
    if len(architectures) > 1:
        raise ValueError(
            f"all --target values must have the same architecture, got {', '.join(architectures)};"
            " export one library per architecture"
        )
    summaries: list[ExportSummary] = []
    errors: list[Exception] = []

    def export_once(context: Any) -> None:
        try:
            if not summaries:  # The first call exports every subgraph.
                summaries.append(_export_model(request, context))
        except Exception as error:
            errors.append(error)  # The host would reduce it to a message.
            raise

    visitor = SubgraphVisitor(export_once, request.options[0].settings.cache_directory)
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    try:
        Interpreter(str(request.model_path), experimental_delegates=[visitor], experimental_op_resolver_type=resolver)
    except Exception as error:
        raise errors[-1] if errors else error from None
    trim_cache()
    return summaries[0]


def _export_model(request: ExportRequest, context: Any) -> ExportSummary:
    """Export the model of the interpreter that `context` belongs to. The host must be preparing a delegate."""
    host = verify_host(context, request.options[0].settings.cache_directory)
    model_buffer = np.memmap(request.model_path, U8, "r").data
    with ExitStack() as stack:
        subgraph_count = count_subgraphs(model_buffer)
        contexts = [stack.enter_context(acquire_subgraph(context, index)) for index in range(subgraph_count)]
        subgraphs = [Subgraph(subgraph_context, host) for subgraph_context in contexts]
        signatures = read_signatures(model_buffer, subgraphs)
        builds = _compile_targets(request, subgraphs, signatures)
        _link_library(request, subgraphs, signatures, builds).write(request.library_path)

    results = [compiled.partition_result for compiled in builds[0].delegate_variant.subgraphs.values()]
    standalone_subgraphs = builds[0].variant.subgraphs
    return ExportSummary(
        node_count=sum(len(result.operators) for result in results),
        delegated_count=sum(len(result.claimed_nodes) for result in results),
        host_required_reasons={
            signature.name: standalone_subgraphs[signature.subgraph_index].host_required_reason
            for signature in signatures
        },
    )


def _compile_targets(
    request: ExportRequest, subgraphs: Sequence[Subgraph], signatures: Sequence[ModelSignature]
) -> list[_TargetBuild]:
    """Compile the model for each target of `request`, and check the options against the result."""
    for options in request.options:
        mismatch = options.tuning.describe_subgraph_mismatch(subgraphs[0]) if options.tuning else ""
        require(not mismatch, mismatch)
    entry_indices = {signature.subgraph_index for signature in signatures}
    builds = []
    for options in request.options:
        frames = request.plan_frames(signatures, options.settings)
        variant = compile_variant(subgraphs, entry_indices, options, request.examples)
        for label in options.selection.preserved_tensors:
            if label not in variant.subgraphs[0].partition_result.preserved_labels:
                raise ValueError(f"option 'keep-tensors' has '{label}', which is no tensor's index or name")
        for compiled in variant.subgraphs.values():
            if compiled.partition_result.reasons:
                require(options.allows_fallback, f"{compiled.host_required_reason}; and fallback is off")
        delegate_variant = compile_delegate_variant(variant, subgraphs, entry_indices, request.examples)
        builds.append(_TargetBuild(variant, delegate_variant, frames))
    return builds


def _link_library(
    request: ExportRequest,
    subgraphs: Sequence[Subgraph],
    signatures: Sequence[ModelSignature],
    builds: Sequence[_TargetBuild],
) -> SharedLibrary:
    """Return the library that holds the native code, and the programs and templates of `builds`."""
    settings = request.options[0].settings
    native = build_native_code(settings.target, settings.cache_directory)
    constants = Segment(CONSTANTS_SEGMENT)
    header, _ = constants.add_table(LibraryHeader, 1)  # Native code finds it at the start of the segment.
    thread_count = max((options.tuning.threads or 0 for options in request.options if options.tuning), default=0)
    header.thread_count = thread_count
    header.signature_count = len(signatures)
    header.frame_count = len(builds[0].frames)
    header.variant_count = len(builds)
    first_variant, header.variants_offset = constants.add_table(VariantRecord, len(builds))

    targets = [options.settings.target for options in request.options]
    for index, (build, target) in enumerate(zip(builds, targets)):
        record = first_variant + index
        record.name_offset = constants.add_string(target.name).offset
        record.feature_mask = get_feature_mask(target)
        for is_in_order in (False, True):
            rank_location = record.get_location(VariantRecord.ranks) + RECORD_WORD_BYTES * is_in_order
            rank_location.write_integer(RECORD_WORD_BYTES, rank_targets(targets, is_in_order).index(target))
        template = build_delegate_template(InstanceBuilder(build.variant, native, constants), len(subgraphs))
        template.store(record.strict_delegate_template)
        if build.delegate_variant is not build.variant:
            builder = InstanceBuilder(build.delegate_variant, native, constants)
            template = build_delegate_template(builder, len(subgraphs))
        template.store(record.delegate_template)
        builder = InstanceBuilder(build.variant, native, constants)
        build_standalone_template(builder, signatures, build.frames, thread_count).store(record.standalone_template)
    variants = [variant for build in builds for variant in (build.variant, build.delegate_variant)]
    exported_indices = {index for variant in variants for index in variant.subgraphs}
    _add_fingerprints(header, constants, subgraphs, exported_indices, settings.cache_directory)
    _add_mismatch_messages(header, constants, request)

    code = native.segment.chunks
    addresses = native.addresses | {CONSTANTS_SYMBOL: compute_constants_address(sum(map(len, code)))}
    exports = {name: addresses[name] for name in external_delegate.EXPORTED}
    exports |= {f"{request.prefix}_{name}": addresses[name] for name in c_api.EXPORTED}
    return SharedLibrary(
        machine=settings.target.machine,
        code=code,
        data=bytes(native.data.contents),
        exports=exports,
        imports=native.data.imports,
        pointers=native.data.get_function_relocations(addresses),
        constants=constants.chunks,
    )


def _add_fingerprints(
    header: LibraryHeader,
    constants: Segment,
    subgraphs: Sequence[Subgraph],
    exported_indices: set[int],
    cache_directory: Path | None,
) -> None:
    """Store what the library needs in order to check that an interpreter has the model of `subgraphs`."""
    first_fingerprint, header.fingerprints_offset = constants.add_table(FingerprintRecord, len(subgraphs))
    for index, subgraph in enumerate(subgraphs):
        quant_spec_nodes = [
            node_index
            for node_index, node, registration in subgraph.structs
            if get_operator_name(registration) == "FULLY_CONNECTED" and has_quant_spec(node.builtin_data)
        ]
        record = first_fingerprint + index
        record.structure_digest, record.weights_digest = compute_fingerprint(subgraph.context, cache_directory)
        record.is_exported = subgraph.index in exported_indices
        record.quant_spec_nodes_offset = constants.add(np.array([len(quant_spec_nodes), *quant_spec_nodes], I32)).offset
    header.subgraph_count = len(subgraphs)
    header.option_sizes_offset = constants.add(compute_option_sizes()).offset
    header.marked_tensor = int((get_tensor_table(subgraphs[0].context)["allocation"] != abi.CONSTANT).argmax())


def _add_mismatch_messages(header: LibraryHeader, constants: Segment, request: ExportRequest) -> None:
    """Store the messages that the library prints when the CPU or the model is not one that it was exported for."""
    targets = (options.settings.target for options in request.options)
    minimum = min(targets, key=lambda target: len(target.required_features))
    features = ", ".join(minimum.required_features)
    cpu_message = f"this CPU lacks instructions that the library uses: {minimum.name} needs {features}"
    origin = f"the library was exported from {request.model_path.name}"
    header.cpu_message_offset = constants.add_string(cpu_message).offset
    header.model_message_offset = constants.add_string(f"{origin}, and this model has other nodes or tensors").offset
    header.weights_message_offset = constants.add_string(f"{origin}, and this model has other weights").offset
