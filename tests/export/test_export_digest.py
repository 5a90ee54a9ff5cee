"""Tests that an exported library's digest depends on exactly those fields of a model that the converter reads."""

from contextlib import ExitStack

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from neonlite.delegate.host.nested_subgraphs import acquire_subgraph
from neonlite.delegate.visitor import SubgraphVisitor
from neonlite.export.fingerprints import compute_fingerprint
from neonlite.graph.tensor import BOOL, F32, I8, I32
from neonlite.runtime.cache.disk_cache import get_default_cache_directory
from support.block_quantization import build_blockwise_lookup, build_quant_spec_dense
from support.control_flow import VALUES, ControlFlowNet, build_if
from support.harness import HOST, assert_same_bits, create_default_interpreter, host, run_inference
from support.libraries import list_delegate_nodes, load_with_library
from support.markers import requires_litert, requires_litert_2_5
from support.models import set_field
from support.net import Net
from support.transformer import Transformer, add_low_bit_constant


class DigestCollector:
    """Has a delegate that computes the digest of every subgraph of the model that it is applied to."""

    def __init__(self, subgraph_count):
        self.delegate = SubgraphVisitor(self._visit, get_default_cache_directory())
        self.subgraph_count = subgraph_count
        self.digests = []

    def _visit(self, context):
        if not self.digests:
            with ExitStack() as stack:
                contexts = [
                    stack.enter_context(acquire_subgraph(context, index)) for index in range(self.subgraph_count)
                ]
                self.digests = [compute_fingerprint(subgraph, get_default_cache_directory()) for subgraph in contexts]


def compute_digests(net, is_allocated_first=False):
    """Return the digest of each subgraph. With `is_allocated_first`, the host allocates tensors before delegation."""
    contents = net.to_bytes()
    collector = DigestCollector(len(net._model.subgraphs))
    resolver = host.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = host.Interpreter(model_content=contents, experimental_op_resolver_type=resolver)
    if is_allocated_first:
        interpreter.allocate_tensors()
    interpreter._interpreter.ModifyGraphWithDelegate(collector.delegate._get_native_delegate_pointer())
    assert collector.digests
    return collector.digests


def build_convolution():
    """Return a net in which tensor 0 is the input, 1 the weights, 2 the bias and 3 the convolution's output."""
    net = Net(I8)
    y = net.add_conv(net.add_random_input(1, 4, 4, 3), 3, 3, size=3)
    net.add_op("SUB", [y, net.add_random_input(1, 4, 4, 3)], "Sub")
    net.subgraph.operators[1].intermediates = [net.add_tensor((), I8, 0.5)]
    return net.finish(5)


def build_custom_operator():
    net = Net()
    return net.finish(net.add_op("Custom", [net.add_random_input(2)], custom=b"abc"))


def build_empty_constant():
    net = Net()
    return net.finish(net.add_op("ADD", [net.add_random_input(1), net.add_constant(np.zeros((0, 3), F32))], "Add"))


def build_sparse():
    """Return a net in which tensor 0 is sparse."""
    net = Net()
    tensor = net.subgraph.tensors[net.add_constant(np.arange(4, dtype=F32))]
    levels = [schema.DimensionMetadataT() for _ in range(3)]
    levels[0].denseSize = levels[2].denseSize = 2
    levels[1].format = schema.DimensionType.SPARSE_CSR
    levels[1].arraySegmentsType = levels[1].arrayIndicesType = schema.SparseIndexVector.Int32Vector
    levels[1].arraySegments, levels[1].arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
    levels[1].arraySegments.values, levels[1].arrayIndices.values = [0, 1, 2], [0, 1]
    tensor.shape = [2, 4]
    tensor.sparsity = schema.SparsityParametersT()
    tensor.sparsity.dimMetadata = levels
    tensor.sparsity.traversalOrder = [0, 1, 2]
    tensor.sparsity.blockMap = [1]
    return net.finish(net.add_op("DENSIFY", [0]))


def build_blockwise():
    """Return a net in which tensor 1 is the weights, 2 their scales and 3 their zero points."""
    net = Transformer()
    x = net.add_random_input(1, 64)
    weights, _ = add_low_bit_constant(net, (4, 64), bits=4, block=32)
    net.subgraph.tensors[weights].quantization.details.zeroPoints = net.add_constant(np.full((4, 2), -1, I8))
    return net.finish(net.add_linear(x, weights))


def build_if_without_inputs():
    net = ControlFlowNet()

    def build_branch():
        return [net.add_constant(VALUES), net.add_constant(-VALUES)]

    return net.finish(*net.add_if(net.add_input((1,), BOOL), [], build_branch, build_branch))


def build_while():
    net = ControlFlowNet()
    inputs = [net.add_input((), I32), net.add_input((), I32)]
    return net.finish(*net.add_while(inputs, net.add_less, lambda i, n: [net.add_sum(i, net.add_ints(1)), n]))


def build_composite():
    net = Transformer()
    inputs = [net.add_random_input(2), net.add_random_input(2)]
    results = net.add_composite(
        inputs, lambda x, y: [net.add_op("SUB", [x, y], "Sub"), net.add_op("NEG", [x])], outputs=2
    )
    net.add_composite(inputs, lambda x, y: [net.add_sum(x, y), net.add_op("ABS", [x])], outputs=2)
    net.finish(*results).to_bytes()  # This writes the decompositions.
    return net


def build_variables():
    """Return a net in which node 0 is CALL_ONCE, and node 1 is VAR_HANDLE."""
    net = ControlFlowNet()
    net.add_variable_initializer(total=VALUES)
    net.add_subgraph([], lambda: [])
    y = net.add_read_variable(net.add_var_handle())
    net._model.subgraphs[0].operators[1].builtinOptions.container = None
    return net.finish(y)


def reverse_items(items):
    return items[::-1]


def flip_first_bit(values):
    return np.array([values[0] ^ 1, *values[1:]], np.asarray(values).dtype)


def flip_last_bit(values):
    return flip_first_bit(values[::-1])[::-1].copy()


TENSORS = "subgraphs.0.tensors"
NODES = "subgraphs.0.operators"
CONVOLUTION_OPTIONS = ("padding", "strideW", "strideH", "fusedActivationFunction", "dilationWFactor", "dilationHFactor")
MUTATIONS = [
    (build_convolution, "operatorCodes.0.version", 3),
    (build_convolution, "operatorCodes.1.builtinCode", schema.BuiltinOperator.DIV),
    *((build_convolution, f"{NODES}.0.builtinOptions.{name}", lambda old: old + 1) for name in CONVOLUTION_OPTIONS),
    (build_convolution, f"{NODES}.0.inputs", [0, 1, -1]),
    (build_convolution, f"{NODES}.1.inputs", reverse_items),
    (build_convolution, f"{NODES}.1.intermediates", []),
    (build_convolution, "subgraphs.0.outputs", [3, 5]),
    (build_convolution, f"{TENSORS}.0.type", schema.TensorType.UINT8),
    (build_convolution, f"{TENSORS}.4.isVariable", True),
    (build_convolution, f"{TENSORS}.0.quantization.scale", [0.25]),
    (build_convolution, f"{TENSORS}.0.quantization.zeroPoint", [1]),
    (build_convolution, f"{TENSORS}.5.quantization", None),
    (build_convolution, f"{TENSORS}.6.quantization.scale", [0.25]),
    (build_convolution, f"{TENSORS}.1.quantization.scale", reverse_items),
    (build_convolution, f"{TENSORS}.1.quantization.zeroPoint", [0, 0, 1]),
    (build_convolution, f"{TENSORS}.1.quantization.quantizedDimension", 3),
    (build_convolution, f"{TENSORS}.1.shape", [3, 1, 9, 3]),
    (build_convolution, f"{TENSORS}.2.buffer", 0),
    (build_convolution, "buffers.1.data", flip_first_bit),
    (build_convolution, "buffers.1.data", flip_last_bit),
    (build_custom_operator, "operatorCodes.0.customCode", "Other"),
    (build_custom_operator, f"{NODES}.0.customOptions", flip_last_bit),
    (build_empty_constant, f"{TENSORS}.1.shape", [0, 4]),
    (build_sparse, f"{TENSORS}.0.sparsity.traversalOrder", [1, 0, 2]),
    (build_sparse, f"{TENSORS}.0.sparsity.blockMap", [0]),
    (build_sparse, f"{TENSORS}.0.sparsity.dimMetadata.2.denseSize", 1),
    (build_sparse, f"{TENSORS}.0.sparsity.dimMetadata.1.arraySegments.values", [0, 2, 2]),
    (build_sparse, f"{TENSORS}.0.sparsity.dimMetadata.1.arrayIndices.values", [1, 0]),
    (build_blockwise, f"{TENSORS}.1.quantization.details.blockSize", 16),
    (build_blockwise, f"{TENSORS}.1.quantization.details.scales", 3),
    (build_blockwise, f"{TENSORS}.1.quantization.details.zeroPoints", -1),
    (build_blockwise, f"{TENSORS}.2.type", schema.TensorType.BFLOAT16),
    (build_blockwise, f"{TENSORS}.2.shape", [2, 4]),
    (build_blockwise, f"{TENSORS}.3.type", schema.TensorType.UINT8),
    (build_blockwise, "buffers.2.data", flip_first_bit),
    (build_if, f"{NODES}.0.outputs", reverse_items),
    (build_if, f"{NODES}.0.builtinOptions.thenSubgraphIndex", 2),
    (build_if, f"{NODES}.0.builtinOptions.elseSubgraphIndex", 1),
    (build_if, "subgraphs.1.inputs", [1, 0, 2]),
    (build_if, "subgraphs.1.inputs", [0, 2, 1]),
    (build_if, "subgraphs.2.inputs", [1, 0, 2]),
    (build_if, "subgraphs.1.outputs", [4, 3, 5]),
    (build_if, "subgraphs.2.outputs", [4, 3, 5]),
    (build_if, "subgraphs.1.outputs", [3, 4, 2]),
    (build_if, "subgraphs.1.tensors.5.shape", [2, 3]),
    (build_if, "subgraphs.1.tensors.5.type", schema.TensorType.INT32),
    (build_if, "subgraphs.1.operators.0.inputs", reverse_items),
    (build_if_without_inputs, "subgraphs.2.outputs", reverse_items),
    (build_while, "subgraphs.1.inputs", reverse_items),
    (build_while, "subgraphs.2.inputs", reverse_items),
    (build_while, "subgraphs.2.outputs", reverse_items),
    (build_composite, f"{NODES}.0.builtinOptions2.decompositionSubgraphIndex", 2),
    (build_composite, "subgraphs.1.inputs", reverse_items),
    (build_composite, "subgraphs.1.outputs", reverse_items),
    (build_variables, f"{NODES}.0.builtinOptions.initSubgraphIndex", 2),
    (build_variables, f"{NODES}.1.builtinOptions.sharedName", "other"),
    (build_variables, f"{NODES}.1.builtinOptions.container", "other"),
]


@pytest.mark.parametrize(
    ("build_model", "path", "value"), MUTATIONS, ids=[f"{build.__name__}-{path}" for build, path, _ in MUTATIONS]
)
def test_the_digest_changes_with_each_field(build_model, path, value):
    if HOST != "ai_edge_litert" and build_model in (build_blockwise, build_composite):
        pytest.skip("older hosts do not load the model")
    expected = compute_digests(build_model())
    assert compute_digests(build_model()) == expected
    assert compute_digests(set_field(build_model(), path, value)) != expected


@requires_litert_2_5
def test_the_digest_covers_block_shape_its_scales_and_quant_spec():
    nets = [build_blockwise_lookup((1, 32)), build_blockwise_lookup((1, 48))]
    nets.append(set_field(build_blockwise_lookup((1, 32)), f"{TENSORS}.1.type", schema.TensorType.BFLOAT16))
    nets += [build_quant_spec_dense(dilation=0.0), build_quant_spec_dense(dilation=3.0)]
    assert len({str(compute_digests(net)) for net in nets}) == len(nets)


def test_a_variables_container_differs_from_its_name():
    net = set_field(build_variables(), f"{NODES}.1.builtinOptions.container", "total")
    set_field(net, f"{NODES}.1.builtinOptions.sharedName", None)
    assert compute_digests(net) != compute_digests(build_variables())


@pytest.mark.parametrize(
    ("path", "value"),
    [(f"{TENSORS}.0.name", "other"), (f"{TENSORS}.3.shape", [1, 4, 4, 3]), ("subgraphs.0.inputs", reverse_items)],
)
def test_the_digest_ignores_fields_that_change_no_result(path, value):
    assert compute_digests(set_field(build_convolution(), path, value)) == compute_digests(build_convolution())


def test_the_digest_is_unchanged_when_the_host_drops_an_unused_input():
    def build_model():
        net = ControlFlowNet()
        inputs = [net.add_input((), I32), net.add_random_input(5)]
        results = net.add_while(
            inputs, lambda i, _: net.add_less(i, net.add_ints(2)), lambda i, x: [net.add_sum(i, i), net.add_sum(x, x)]
        )
        return net.finish(*results)

    assert compute_digests(build_model(), is_allocated_first=True) == compute_digests(build_model())


def test_a_library_declines_a_model_whose_branch_has_permuted_inputs_or_outputs(export, capfd):
    library = export(build_if())
    inputs = [np.ones(1, BOOL), VALUES + 1, VALUES * 3, VALUES * 7]
    assert_same_bits(
        run_inference(load_with_library(library, build_if()), inputs),
        run_inference(create_default_interpreter(build_if().to_bytes()), inputs),
    )
    for path, value in (("subgraphs.1.inputs", [1, 0, 2]), ("subgraphs.1.outputs", [4, 3, 5])):
        other_net = set_field(build_if(), path, value)
        assert_same_bits(
            run_inference(load_with_library(library, other_net, {}), inputs),
            run_inference(create_default_interpreter(other_net.to_bytes()), inputs),
        )
        assert "this model has other nodes or tensors" in capfd.readouterr().err


@requires_litert
def test_a_library_accepts_a_quant_spec_only_if_it_was_exported_with_it(export, capfd):
    def build_model(**fields):
        net = Net()
        return net.finish(net.add_op("NEG", [net.add_dense(net.add_random_input(1, 4), 4, 3, **fields)]))

    library = export(build_model())
    load_with_library(library, build_model(quantSpec=[]))
    with pytest.raises((RuntimeError, ValueError), match="this model has other nodes"):
        load_with_library(library, build_model(quantSpec=[1, 2, 3, 4]))

    library = export(build_model(quantSpec=[1, 2, 3, 4]), name="with_spec")
    capfd.readouterr()
    resolver = host.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = load_with_library(
        library, build_model(quantSpec=[1, 2, 3, 4]), {}, experimental_op_resolver_type=resolver
    )
    assert len(list_delegate_nodes(interpreter)) == 1 and "other nodes" not in capfd.readouterr().err
