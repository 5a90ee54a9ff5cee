"""Runs the operators' lowerings over a model's nodes. The support check and the conversion are this one code path."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from functools import partial

from ..graph.builder import Builder
from ..graph.graph import Graph
from ..graph.ops.compressed import CompressedTensor
from ..graph.tensor import (
    F16,
    F32,
    Encoding,
    Shape,
    ShapeMismatchError,
    Tensor,
    UnsupportedError,
    require,
    require_size,
)
from .compressed_constants import build_compressed_tensor, needs_compressed_tensor
from .encodings import apply_declared_encoding, get_tensor_encoding
from .float16_tensors import Float16Converter, has_float16_operands
from .model import ModelNode, ModelTensor, Variable
from .operators import OPERATORS
from .registry import NodeContext, Operator
from .shape_arguments import ShapeArguments
from .tensor_lists import iter_body_nodes
from .variables import (
    VariableResizedError,
    VariableValues,
    find_assigned_variables,
    find_read_variables,
    iter_variable_accesses,
)


class UnsupportedNodeError(UnsupportedError):
    """`node` cannot be converted. `reason` is the text that users see in a report."""

    def __init__(self, node: ModelNode, reason: object, is_shape_mismatch: bool = False) -> None:
        super().__init__(_format_node_message(node, reason))
        self.node = node
        self.reason = f"{node.op}: {reason}"
        self.is_shape_mismatch = is_shape_mismatch
        """Whether the node might be converted with other input shapes."""
        self.needs_host = isinstance(reason, VariableResizedError)
        """Whether the node should run on the host's kernel, rather than be compiled for each shape."""


class _Section:
    """The nodes that are converted into one graph. A tensor from another section is an input of that graph."""

    def __init__(self) -> None:
        self.builder = Builder()
        self.tensors: dict[int, Tensor] = {}
        self.variables = VariableValues()
        self.float16 = Float16Converter()


class Conversion:
    """Converts nodes one at a time into layer graphs. A tensor that no added node produces becomes a graph input."""

    def __init__(
        self,
        shapes: Mapping[int, Shape] | None = None,
        values: Mapping[int, Shape] | None = None,
        follows_xnnpack: bool = True,
        folded: Mapping[int, Tensor] | None = None,
    ) -> None:
        """Start a conversion. Each mapping is keyed by tensor index.

        `shapes` overrides the declared shapes of inputs. `folded` has the constant outputs of earlier nodes.
        `values` has the values of the inputs that determine shapes, and under `~index` an input's nonzero count.
        If it is None, this is a dry run, which lists the nodes that need such values in `pending_shape_arguments`.
        """
        self.needs_xnnpack = False
        """Whether some node follows XNNPACK's semantics or has float16 tensors, unlike the host's builtin kernels."""
        self.folded: dict[int, Tensor] = dict(folded or {})
        """The outputs that are constant for all input shapes."""
        self.shape_derived_constants: set[int] = set()
        """The outputs that are constant for the current input shapes."""
        self.shape_arguments: dict[int, list[int]] = {}
        """For each node index, the inputs that determine its shapes, as keys of `values`."""
        self.pending_shape_arguments: dict[int, list[int]] = {}
        """For each node with unknown shape arguments, those that must be computed and read back before it can run."""
        self._follows_xnnpack = follows_xnnpack
        self._input_shapes = shapes or {}
        self._input_values = values
        self._sections: dict[int, _Section] = defaultdict(_Section)
        self._section_index = 0
        self._node_sections: dict[int, int] = {}
        self._outputs: dict[int, Tensor] = dict(self.folded)
        """The outputs of the converted nodes of all sections."""
        self._unconverted_outputs: set[int] = set()
        """The outputs of the nodes that failed with a shape mismatch."""
        self._updated_states: dict[int, Tensor] = {}
        self._node_checks: dict[int, dict[Tensor, str]] = {}
        self._layer_name = ""
        """Within a composite's decomposition, the name of the composite's output, which all its layers take."""

    @property
    def _section(self) -> _Section:
        return self._sections[self._section_index]

    def add_node(self, node: ModelNode, section: int = 0, operator: Operator | None = None) -> None:
        """Convert `node` into the graph of `section`. `operator` overrides its entry in `OPERATORS`.

        Raise `UnsupportedNodeError` on failure, and leave no tensor that a later node could use.
        """
        self._section_index = section
        is_dry_run = self._input_values is None
        arguments = ShapeArguments(self._section.builder, self._get_input_values, is_dry_run)
        try:
            require(node.op in OPERATORS, "the operator is not supported")
            results = self._lower_node(node, operator or OPERATORS[node.op], arguments)
            if arguments.uses_placeholders:
                raise ShapeMismatchError("the output shape is known only at run time")
        except UnsupportedError as reason:
            is_shape_mismatch = isinstance(reason, ShapeMismatchError) and not self._has_only_constant_inputs(node)
            if is_shape_mismatch:
                self._unconverted_outputs.update(output.index for output in node.outputs)
                if arguments.uses_placeholders:
                    pending = self._find_input_indices(node, arguments.data_dependent_arguments)
                    self.pending_shape_arguments[node.index] = pending
            # A local variable for the error would form a cycle with this frame, and keep all its callers' locals alive.
            raise UnsupportedNodeError(node, reason, is_shape_mismatch) from None
        finally:
            checks = self._section.builder.take_checks()
            if arguments.value_arguments or arguments.count_arguments:
                value_keys = self._find_input_indices(node, arguments.value_arguments)
                count_keys = [~index for index in self._find_input_indices(node, arguments.count_arguments)]
                self.shape_arguments[node.index] = value_keys + count_keys
            if is_dry_run:  # The next node may end up in another partition.
                self._section.variables.assigned.clear()
        self._node_sections[node.index] = section
        self._node_checks[node.index] = {flag: _format_node_message(node, text) for flag, text in checks.items()}
        self._record_results(node, results)

    @classmethod
    def convert_node(
        cls, builder: Builder, node: ModelNode, inputs: Sequence[Tensor], follows_xnnpack: bool
    ) -> list[Tensor]:
        """Convert `node` alone into `builder`, and return its outputs. `inputs` omits the absent optional inputs."""
        conversion = cls({}, {}, follows_xnnpack)
        conversion._section.builder = builder
        conversion._section.tensors.update(zip((source.index for source in node.inputs if source), inputs))
        conversion.add_node(node)
        return [conversion.get_tensor(output) for output in node.outputs]

    def can_fail(self, node_index: int) -> bool:
        """Return whether the node `node_index` checks its inputs at run time. One that is not converted yet may."""
        return node_index not in self._node_checks or bool(self._node_checks[node_index])

    def get_shape(self, source: ModelTensor) -> Shape:
        """Return the inferred shape of `source`, or else its overridden or declared shape."""
        output = self._outputs.get(source.index)
        return output.shape if output else self._input_shapes.get(source.index, source.shape)

    def get_tensor(self, source: ModelTensor) -> Tensor:
        """Return the graph tensor for `source` in the current section. For a state, that is its initial value."""
        output = self._outputs.get(source.index)
        if output and output.data is not None:
            return output.decompressed if isinstance(output, CompressedTensor) else output
        tensors = self._section.tensors
        if source.index not in tensors:
            encoding = get_tensor_encoding(source)
            shape = self.get_shape(source)
            require(all(extent >= 0 for extent in shape), f"'{source.name}' has invalid shape {list(shape)}")
            require_size(shape)
            tensors[source.index] = Tensor(shape, encoding, source.read() if source.read else None, source.name)
        return tensors[source.index]

    def get_assigned_variables(self) -> dict[Variable, Tensor]:
        """Return the values that the nodes of the current section have assigned to resource variables."""
        return self._section.variables.assigned

    def can_finish(self, nodes: Sequence[ModelNode], inputs: Collection[ModelTensor]) -> bool:
        """Return whether `nodes` were converted as they would be in isolation, with `inputs` as the graph's inputs.

        If so, their section becomes the current one.
        """
        sections = {self._node_sections.get(node.index) for node in nodes if not is_folded(node, self.folded)}
        if len(sections) > 1 or None in sections or any(iter_variable_accesses(nodes)):
            return False
        self._section_index = next(iter(sections), None) or 0
        builder = self._section.builder
        return all(tensor.data is None and not builder.get_producer(tensor) for tensor in map(self.get_tensor, inputs))

    def finish(
        self,
        nodes: Sequence[ModelNode],
        inputs: Iterable[ModelTensor],
        outputs: Iterable[ModelTensor],
        trailing_outputs: Iterable[ModelTensor],
    ) -> Graph:
        """Return the graph of `nodes`, which belong to the current section.

        Its inputs are `inputs` and the variables that `nodes` read. Its outputs are `outputs`, the variables that
        `nodes` assign, and `trailing_outputs`.
        """
        checks = {flag: text for node in nodes for flag, text in self._node_checks.get(node.index, {}).items()}
        builder, variables = self._section.builder, self._section.variables
        assigned = [variables.read(builder, variable) for variable in find_assigned_variables(nodes)]
        return builder.finish(
            [*map(self.get_tensor, inputs), *map(variables.get_input, find_read_variables(nodes))],
            [*map(self._get_current_value, outputs), *assigned, *map(self._get_current_value, trailing_outputs)],
            checks,
        )

    def _lower_node(self, node: ModelNode, operator: Operator, arguments: ShapeArguments) -> list[Tensor]:
        """Validate `node`, call the lowering of `operator`, and return the outputs followed by the updated states."""
        operator.validate_node(node)
        states = get_state_tensors(node)
        for state in states:  # Another consumer could run after the state has been overwritten in place.
            is_shared = any(state.index in section.tensors for section in self._sections.values())
            require(
                state.is_variable and not is_shared,
                f"the state '{state.name}' must be a variable tensor that no other node uses",
            )
        inputs = [
            self._get_operand(node, source, position == operator.compressed_input) if source else None
            for position, source in enumerate(node.inputs)
        ]
        builder, float16 = self._section.builder, self._section.float16
        names = (source.name for source in (*node.outputs, *reversed(node.inputs)) if source)
        builder.name = self._layer_name or next(names, "")
        encodings = [get_tensor_encoding(output) for output in node.outputs]
        self.needs_xnnpack |= has_float16_operands(node)
        is_widened = float16.needs_widening(node, operator, inputs)
        if is_widened:
            inputs = [tensor and float16.widen(builder, tensor) for tensor in inputs]
            encodings = [Encoding(F32) if encoding.dtype == F16 else encoding for encoding in encodings]
        operator.validate_inputs(node, inputs)
        context = NodeContext(
            builder=builder,
            options=operator.parse_options(node.options),
            outputs=encodings,
            source=node,
            arguments=arguments,
            should_follow_xnnpack=self._should_follow_xnnpack,
            inline_body=partial(self._inline_body, node),
            variables=self._section.variables,
        )
        result = operator.lower(context, *inputs)
        results = [result] if isinstance(result, Tensor) else list(result)
        expected_count = len(results) - len(states)
        require(len(node.outputs) == expected_count, f"expected {expected_count} outputs, got {len(node.outputs)}")
        declared_results = [*node.outputs, *states]
        for position, declared in enumerate(declared_results):
            if is_widened and declared.dtype == F16 and results[position].dtype == F32:
                results[position] = float16.narrow(builder, results[position], must_round=node.op == "CAST")
        return [apply_declared_encoding(builder, *pair) for pair in zip(results, declared_results)]

    def _record_results(self, node: ModelNode, results: Sequence[Tensor]) -> None:
        """Make `results`, the outputs and updated states of `node`, available to later nodes."""
        is_shape_independent = self._has_only_constant_inputs(node)
        for output, tensor in zip(node.outputs, results):
            self._outputs[output.index] = self._section.tensors[output.index] = tensor
            if tensor.data is not None and is_shape_independent:
                self.folded[output.index] = tensor
            elif tensor.data is not None:
                self.shape_derived_constants.add(output.index)
        for state, tensor in zip(get_state_tensors(node), results[len(node.outputs) :]):
            self._updated_states[state.index] = tensor

    def _inline_body(
        self, node: ModelNode, body_index: int, builder: Builder, inputs: Sequence[Tensor], variables: VariableValues
    ) -> list[Tensor]:
        """Convert `node.bodies[body_index]` on `inputs` into `builder`, and return its outputs."""
        body = node.bodies[body_index]
        outer_name = builder.name
        outer_checks = builder.take_checks()
        inner = Conversion({}, {}, follows_xnnpack=False)
        inner._layer_name = outer_name if node.op == "STABLEHLO_COMPOSITE" else self._layer_name
        section = inner._section
        section.builder = builder
        section.variables = variables
        section.float16 = self._section.float16
        require(len(body.inputs) == len(inputs), f"its subgraph takes {len(body.inputs)} inputs, got {len(inputs)}")
        for parameter, argument in zip(body.inputs, inputs):
            if parameter and not parameter.read:
                section.tensors[parameter.index] = apply_declared_encoding(builder, argument, parameter)

        def require_defined(sources: Iterable[ModelTensor | None]) -> None:
            for source in sources:
                if source and not source.read and source.index not in section.tensors:
                    raise UnsupportedError(f"its subgraph reads '{source.name}', which has no producer")

        for body_node, operator in iter_body_nodes(body):
            require_defined(body_node.inputs)
            try:
                inner.add_node(body_node, operator=operator)
            except UnsupportedNodeError as error:
                error_type = ShapeMismatchError if error.is_shape_mismatch else UnsupportedError
                raise error_type(f"its subgraph has {error.reason}") from None
        require_defined(body.outputs)
        inner_checks = {flag: text for checks in inner._node_checks.values() for flag, text in checks.items()}
        builder.add_checks(outer_checks | inner_checks)
        builder.name = outer_name
        self.needs_xnnpack |= inner.needs_xnnpack
        require(not inner._updated_states, f"its subgraph updates the state tensors {list(inner._updated_states)}")
        return [inner.get_tensor(output) for output in body.outputs]

    def _get_operand(self, node: ModelNode, source: ModelTensor, may_be_compressed: bool) -> Tensor:
        """Return the tensor that the lowering of `node` receives for its input `source`."""
        if source.type_name == "uint4" and node.op not in ("CAST", "DEQUANTIZE"):
            require(source.block_shape, f"'{source.name}' is uint4, which this operator takes only with a block_shape")
        if may_be_compressed:
            output = self._outputs.get(source.index)
            if isinstance(output, CompressedTensor):
                return output
            if needs_compressed_tensor(source):
                require_size(source.shape)
                return build_compressed_tensor(source)
            if node.op == "FULLY_CONNECTED" and source.dtype == F16 and source.read:
                require_size(source.shape)
                return build_compressed_tensor(source, is_dequantized=True)
        return self._get_current_value(source)

    def _get_current_value(self, source: ModelTensor) -> Tensor:
        return self._updated_states.get(source.index) or self.get_tensor(source)

    def _find_input_indices(self, node: ModelNode, tensors: Collection[Tensor]) -> list[int]:
        """Return the tensor indices of the inputs of `node` that were converted to one of `tensors`."""
        indices = (source.index for source in node.inputs if source)
        section_tensors = self._section.tensors
        return [
            index for index in indices if section_tensors.get(index) in tensors or self._outputs.get(index) in tensors
        ]

    def _get_input_values(self, source: Tensor, is_count: bool) -> Shape | None:
        """Return the values of the graph input `source`, or its nonzero count if `is_count`. A dry run returns None.

        The output of a node that could not be converted is run-time data, and raises `UnsupportedError`.
        """
        for index, tensor in self._section.tensors.items():
            if tensor is not source:
                continue
            if self._input_values is None and index not in self._unconverted_outputs:
                return None
            key = ~index if is_count else index
            if self._input_values and key in self._input_values:
                return self._input_values[key]
        raise UnsupportedError(f"'{source.name}' is computed at run time, and must be a constant")

    def _has_only_constant_inputs(self, node: ModelNode) -> bool:
        are_constant = all(source.read or source.index in self.folded for source in node.inputs if source)
        return are_constant and not any(iter_variable_accesses([node]))

    def _should_follow_xnnpack(self) -> bool:
        self.needs_xnnpack |= self._follows_xnnpack
        return self._follows_xnnpack


def is_folded(node: ModelNode, folded: Container[int]) -> bool:
    """Return whether `node` has outputs, and all their indices are in `folded`."""
    return bool(node.outputs) and all(output.index in folded for output in node.outputs)


def get_state_tensors(node: ModelNode) -> list[ModelTensor]:
    """Return the variable tensors that `node` updates in place. An unsupported operator has none."""
    positions = OPERATORS[node.op].state_inputs if node.op in OPERATORS else ()
    return [source for position, source in enumerate(node.inputs) if source and position in positions]


def _format_node_message(node: ModelNode, message: object) -> str:
    return f"node {node.index}, {node.op}: {message}"
