"""Looks up or compiles a partition's program for an input signature.

A warm start imports neither the converter nor the compiler, so the functions that need them import them.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...compiler.routine_sets import load_driver
from ...compiler.settings import Settings
from ...compiler.workers.background import BackgroundCompilation
from ...graph.tensor import I64, U8
from ...kernels.structs import RECORD_WORD_BYTES
from ...runtime.cancellation import Cancelled
from ...runtime.executable import CompiledProgram, Executable
from ...runtime.program import Program
from ...runtime.records import TableHeader
from ..host.identity import compute_content_key
from ..host.subgraph import Subgraph
from ..options import Options
from .errors import UnsupportedShapeError
from .partition_spec import InputSignature, PartitionSpec, ShapePattern, Shapes
from .program_cache import ProgramCache, create_program_cache

if TYPE_CHECKING:
    from ...compiler.cpu.program_loader import CompileRequest
    from ...graph.sizes import Symbols
    from .partition_converter import ConvertedPartition, PartitionConverter

MAX_VARIANTS = 8
"""The limit on programs with different guards for one pattern. Further shapes are compiled statically."""
MAX_COPIED_CONSTANT_BYTES = 64 * 2**20
"""A specialization is compiled from a copy of the constants, because the interpreter may be freed in the meantime."""


class PostponedProgram(NamedTuple):
    """The output shapes of a program whose compilation was cancelled."""

    output_shapes: Shapes


ProgramResult = CompiledProgram | BackgroundCompilation | PostponedProgram


class ProgramProvider:
    """Gets the programs of the partition `spec` from `cache`, or compiles them.

    The key of a static program is its shape key, that of a symbolic one is `(pattern, variant_index)`, and that of a
    specialization is `(pattern, shape_key)`.
    """

    def __init__(self, subgraph: Subgraph, spec: PartitionSpec, cache: ProgramCache, options: Options) -> None:
        self.subgraph = subgraph
        self.spec = spec
        self.cache = cache
        self.options = options

    def with_settings(self, settings: Settings) -> ProgramProvider:
        """Return a provider for the same partition that compiles with `settings`, and shares this one's counter."""
        options = self.options._replace(settings=settings)
        cache = create_program_cache(self.subgraph, self.spec, options)
        cache.counter = self.cache.counter
        return ProgramProvider(self.subgraph, self.spec, cache, options)

    def create_converter(self) -> PartitionConverter:
        from ...converter.mapped_constants import replace_constants_with_inputs
        from .partition_converter import PartitionConverter

        nodes = [self.subgraph.nodes[index] for index in self.spec.nodes]
        nodes = replace_constants_with_inputs(nodes, set(self.spec.inputs))
        return PartitionConverter(self.spec, nodes, self.subgraph.host.xnnpack_resizes)

    def update_model_identity(self, model_identity: str) -> None:
        """Switch to the cache for `model_identity`, since an application can change constants in its own memory."""
        if model_identity != self.cache.model_identity:
            self.cache = self.cache.clone_for_model(model_identity)

    def get_program(self, signature: InputSignature) -> ProgramResult:
        """Return a program for `signature`, preferring a symbolic one if its pattern has symbols."""
        shape_key = signature.shape_key
        pattern = self.spec.get_shape_pattern(signature)
        # Storing the error itself would form a cycle with this frame, and keep the partition alive.
        guards_by_message: dict[str, CompiledProgram] = {}
        if None in pattern:
            if specialization := self.cache.find((pattern, shape_key)):
                return specialization
            try:
                if program := self._select_symbolic_variant(signature, pattern):
                    return program
            except UnsupportedShapeError as error:
                error.guards = compile_guards(error.symbols)
                if error.needs_host and self.options.allows_fallback:
                    raise
                guards_by_message[str(error)] = error.guards
        try:
            if program := self._find_program(shape_key):
                return program
            return self.compile_converted(shape_key, signature, self._convert(signature, shape_key))
        except UnsupportedShapeError as error:
            # If the messages differ, the symbols caused the first error, and its guards do not describe this one.
            error.guards = guards_by_message.get(str(error))
            raise

    def get_symbolic_program(self, signature: InputSignature, pattern: ShapePattern) -> ProgramResult | None:
        """Return a program for `pattern` whose guards accept `signature`, or None if there can be none."""
        try:
            return self._select_symbolic_variant(signature, pattern)
        except UnsupportedShapeError:
            return None

    def compile_converted(self, key: object, signature: InputSignature, converted: ConvertedPartition) -> ProgramResult:
        """Load or compile the program for `converted`, which must accept `signature`, and cache it under `key`."""
        from ...compiler.cpu.program_loader import CompileRequest, load_or_compile_program
        from ...graph.sizes import get_size_hint

        cache = self.cache
        request = CompileRequest(converted.graph, self.options.settings)
        name = request.compute_cache_key()
        program = request.load_cached(name)
        if (
            program
            and request.graph.symbols
            and not check_guards(CompiledProgram(program, "", load_driver(None)), signature)
        ):
            # The cached program has the same graph, but the compiler has added guards of its own.
            name = f"{name} {signature.shape_key}"
            program = request.load_cached(name)
        if not program and not self.options.waits_for_compile and self._can_run_on_host(converted):
            compilation = BackgroundCompilation(partial(_compile_request, cache, key, _serialize(request), name))
            if compilation.start():
                cache.compiling[key] = compilation
                return compilation
        try:
            return cache.add(key, name, program or load_or_compile_program(request, name))
        except Cancelled:
            output_shapes = tuple(tuple(map(get_size_hint, output.shape)) for output in request.graph.outputs)
            return PostponedProgram(output_shapes)

    def compile_ahead(self) -> None:
        """Compile programs for the dynamic axes, and for any number of nonzero elements in the input of a WHERE."""
        for signature in self.spec.list_nonzero_count_signatures():
            self.get_program(signature)
        if example := self.create_converter().convert_for_dynamic_axes():
            signature, converted = example
            key = (self.spec.get_shape_pattern(signature), 0)
            if not self._find_program(key):
                self.compile_converted(key, signature, converted)

    def specialize_for_shape(self, signature: InputSignature, pattern: ShapePattern) -> Iterator[BackgroundCompilation]:
        """Yield the background steps that specialize the program for `pattern` to `signature`.

        The caller starts each step, and requests the next one only after it has ended.
        """
        cache = self.cache

        def load_or_import_compiler() -> CompiledProgram | None:
            program = cache.find((pattern, signature.shape_key))
            if not program:  # Importing these now keeps the delay out of the invoke that starts the next step.
                for module in (".partition_converter", "..host.reader", "...compiler.cpu.program_loader"):
                    import_module(module, __package__)
            return program

        lookup = BackgroundCompilation(load_or_import_compiler)
        yield lookup
        if lookup.compiled:
            return
        converter = self.create_converter()
        constant_bytes = sum(tensor.stored.nbytes for tensor in converter.tensors.values() if tensor.stored is not None)
        if constant_bytes <= MAX_COPIED_CONSTANT_BYTES:
            writable_nodes = None if self.subgraph.file_key else list(self.subgraph.nodes.values())
            pickled = _serialize((converter, writable_nodes))
            yield BackgroundCompilation(
                partial(_compile_specialization, cache, pickled, signature, pattern, self.options)
            )

    def _select_symbolic_variant(self, signature: InputSignature, pattern: ShapePattern) -> ProgramResult | None:
        for variant_index in range(MAX_VARIANTS):
            key = (pattern, variant_index)
            program = self._find_program(key) or self._compile_symbolic(key, signature, pattern)
            if not isinstance(program, CompiledProgram) or check_guards(program, signature):
                return program
        return None

    def _compile_symbolic(self, key: object, signature: InputSignature, pattern: ShapePattern) -> ProgramResult | None:
        """Compile a program for `pattern`, or return None if the partition converts only with static shapes."""
        from ...compiler.cpu.legalize import legalize_graph

        try:
            converted = self._convert(signature, pattern)
            # Legalization computes with the sizes too, so it can fail in the same way.
            converted = converted._replace(graph=legalize_graph(converted.graph))
        except UnsupportedShapeError:
            raise
        except Exception:
            return None
        return self.compile_converted(key, signature, converted)

    def _convert(self, signature: InputSignature, pattern: ShapePattern) -> ConvertedPartition:
        self.update_model_identity(self.subgraph.compute_identity())
        return self.create_converter().convert(signature, pattern)

    def _find_program(self, key: object) -> CompiledProgram | BackgroundCompilation | None:
        """Return the program or the running compilation for `key`. Raise the error of one that has failed."""
        compiling = self.cache.compiling
        compilation = compiling.get(key)
        if compilation and compilation.has_ended[0]:
            del compiling[key]
            if compilation.error:
                raise compilation.error
        return compiling.get(key) or self.cache.find(key)

    def _can_run_on_host(self, converted: ConvertedPartition) -> bool:
        return not converted.needs_xnnpack and all(map(self.subgraph.has_kernel, self.spec.nodes))


def compile_guards(symbols: Symbols | None) -> CompiledProgram:
    """Return a program that only checks the guards of `symbols`."""
    from ...compiler.cpu.shape_function import compile_shape_function

    empty_header = [0] * (TableHeader.get_size() // RECORD_WORD_BYTES)
    table, operations, patches = compile_shape_function(empty_header, symbols)
    return CompiledProgram(
        Program(np.empty(0, U8), table, shape_operations=operations, patches=patches), "", load_driver(None)
    )


def check_guards(compiled: CompiledProgram, signature: InputSignature) -> bool:
    """Return whether the guards of the symbolic program `compiled` accept `signature`."""
    return Executable(compiled).resize(np.array(signature.shape_key, I64))


def _serialize(value: object) -> bytes:
    """Pickle `value` to copy its constants, which are in model memory that is freed with the interpreter."""
    import pickle

    return pickle.dumps(value, 5)


def _compile_request(cache: ProgramCache, key: object, pickled_request: bytes, name: str) -> CompiledProgram:
    """Compile `pickled_request` in a worker, and add the program to `cache` under `key`."""
    import pickle

    from ...compiler.cpu.program_loader import compile_in_worker

    request: CompileRequest = pickle.loads(pickled_request)
    return cache.add(key, name, compile_in_worker(request, name, outlives_caller=True))


def _compile_specialization(
    cache: ProgramCache, pickled: bytes, signature: InputSignature, pattern: ShapePattern, options: Options
) -> CompiledProgram | None:
    """Compile a static program for `signature` that rounds as the symbolic one for `pattern` does.

    `pickled` holds the converter and, for a writable model, its nodes. Return None if their constants have changed.
    """
    import pickle

    from ...compiler.cpu.program_loader import CompileRequest, compile_in_worker

    converter, writable_nodes = pickle.loads(pickled)
    if writable_nodes and compute_content_key(writable_nodes) != cache.model_identity:
        return None
    request = CompileRequest(converter.convert(signature, pattern).graph, options.settings, specialize=True)
    name = request.compute_cache_key()
    return cache.add(
        (pattern, signature.shape_key), name, request.load_cached(name) or compile_in_worker(request, name)
    )
