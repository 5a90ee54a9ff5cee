"""Tests STABLEHLO_COMPOSITE, which is compiled by inlining its decomposition."""

import neonlite
import numpy as np
import pytest
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import F32, I32
from support.harness import (
    assert_close,
    assert_matches_reference,
    assert_same_bits,
    create_builtin_interpreter,
    create_delegated_interpreter,
    disable_compilation,
    run_inference,
)
from support.markers import requires_litert
from support.net import generate_values
from support.transformer import Transformer, build_nested_composite

pytestmark = requires_litert


def generate_inputs(row_count):
    """Return the inputs of `build_nested_composite()` for `row_count` rows."""
    random = np.random.default_rng(row_count)
    return [generate_values((row_count, 5), F32, random), generate_values(5, F32, random)]


def assert_matches_builtin(interpreter, model, row_count):
    inputs = generate_inputs(row_count)
    actual = run_inference(interpreter, inputs)
    assert_close(actual, run_inference(create_builtin_interpreter(model), inputs), magnitude=8)


def test_unknown_and_nested_composites_are_inlined():
    assert_matches_reference(build_nested_composite(), oracle=create_builtin_interpreter)


def test_only_the_calling_subgraph_is_compiled_and_can_be_resized(tmp_path):
    model = build_nested_composite().to_bytes()
    earlier_partitions = get_live_partitions()
    for _ in ("cold", "warm"):
        delegate = neonlite.Delegate(cache_dir=tmp_path)
        interpreter = create_delegated_interpreter(model, delegate)
        assert len(list(tmp_path.glob("program-*"))) in (1, 2)
        for row_count in (2, 7, 1):
            assert_matches_builtin(interpreter, model, row_count)
        nodes = delegate.report().nodes
        assert all(node.delegated for node in nodes)
        # LiteRT 2.5 does not offer a delegate the decomposition of a composite that it has claimed.
        assert [node.subgraph for node in nodes] in ([0, 0], [0, 0, 1, 1, 2, 2])
        is_compiled = [
            bool(partition.plans) for partition in get_live_partitions() if partition not in earlier_partitions
        ]
        assert is_compiled == [True, False, False][: len(nodes) // 2]
        earlier_partitions = get_live_partitions()


def test_cache_distinguishes_models_that_differ_only_in_a_decomposition():
    models = [build_nested_composite(factor).to_bytes() for factor in (3, 4)]
    interpreters = [create_delegated_interpreter(model) for model in models]
    for model, interpreter in zip(models, interpreters):
        assert_matches_builtin(interpreter, model, row_count=2)


@pytest.mark.falls_back
@pytest.mark.parametrize("thread_count", [1, 2])
def test_composite_falls_back_to_host_kernels(thread_count):
    model = build_nested_composite().to_bytes()
    delegate = neonlite.Delegate(cache_dir="")
    interpreter = create_delegated_interpreter(model, delegate, num_threads=thread_count)
    with disable_compilation():
        for row_count in (7, 3):
            inputs = generate_inputs(row_count)
            actual = run_inference(interpreter, inputs)
            assert_same_bits(actual, run_inference(create_builtin_interpreter(model), inputs))
    assert not delegate.report().nodes[0].delegated


@pytest.mark.nothing_delegated
def test_decomposition_with_unsupported_operator_is_delegated_as_a_subgraph():
    net = Transformer()

    def build_decomposition(x):
        return net.add_op("NEG", [net.add_unsupported_op(x, net.add_op("ABS", [x]))])

    model = net.finish(net.add_composite([net.add_random_input(2, 5)], build_decomposition)).to_bytes()
    inputs = generate_inputs(2)[:1]
    delegate = neonlite.Delegate()
    interpreter = create_delegated_interpreter(model, delegate)
    assert_close(run_inference(interpreter, inputs), run_inference(create_builtin_interpreter(model), inputs))
    composite, *decomposition_nodes = delegate.report().nodes
    assert "its subgraph has MUL" in composite.reason
    assert [node.delegated for node in decomposition_nodes] == [True, False, True]


def test_error_in_decomposition_names_the_composite():
    net = Transformer()
    y = net.add_composite(
        [net.add_random_input(4), net.add_input((2,), I32)],
        lambda x, indices: net.add_op("GATHER", [x, indices], "Gather"),
    )
    with pytest.raises(RuntimeError, match=r"STABLEHLO_COMPOSITE.*GATHER.*out of bounds"):
        run_inference(create_delegated_interpreter(net.finish(y).to_bytes()), [np.ones(4, F32), np.array([0, 4], I32)])


@pytest.mark.nothing_delegated
def test_recursive_composite_is_declined():
    net = Transformer()

    def build_decomposition(x):
        return net.add_composite([x], lambda x: net.add_op("NEG", [x]))

    net.add_outputs(net.add_composite([net.add_random_input(4)], build_decomposition))
    net.to_bytes()  # Serialization adds the decompositions' subgraphs.
    net._model.subgraphs[1].operators[0].builtinOptions2.decompositionSubgraphIndex = 1
    delegate = neonlite.Delegate()
    create_delegated_interpreter(net.to_bytes(), delegate)
    assert "cannot be read" in delegate.report().nodes[0].reason
