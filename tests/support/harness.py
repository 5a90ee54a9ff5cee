"""Creates interpreters, runs models, and compares the delegate's outputs with those of the reference kernels.

NEONLITE_TEST_HOST names the host: ai_edge_litert (the default), tflite_runtime or tensorflow. The reference kernels are
always ai_edge_litert's, since tflite_runtime lacks many of them and has bugs in others.
NEONLITE_TEST_TARGETS lists the targets, by default all that this CPU runs. One may be `best`.
NEONLITE_TEST_CORES lists emulated Arm cores, on which `iter_target_interpreters` also runs each model.
"""

import contextlib
import importlib
import math
import os
from unittest import mock

import neonlite
import numpy as np
from ai_edge_litert import interpreter as litert
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.delegate.partitioning import partition_cache, partitioner
from neonlite.delegate.partitioning.program_provider import ProgramProvider
from neonlite.graph.tensor import C64, F32, I8, U8, UnsupportedError
from neonlite.kernels.targets import find_target, list_available_targets

from support.emulation import COVERAGE, EMULATED_CORES, WITH_ARMV7, EmulatedInterpreter
from support.net import generate_values

HOST = os.environ.get("NEONLITE_TEST_HOST", "ai_edge_litert")
HOST_MODULE = "tensorflow.lite.python.interpreter" if HOST == "tensorflow" else f"{HOST}.interpreter"
host = importlib.import_module(HOST_MODULE)
IS_THOROUGH = bool(os.environ.get("NEONLITE_TEST_THOROUGH"))
DEFAULT_TARGETS = [target.name for target in list_available_targets()] if IS_THOROUGH else ["best"]
TARGETS = os.environ.get("NEONLITE_TEST_TARGETS", "").split() or DEFAULT_TARGETS
TARGETS = [find_target().name if name == "best" else name for name in TARGETS]
TYPES = (F32, I8, U8)
EPSILON = np.finfo(F32).eps


def get_example_count(thorough_count):
    """Return how many models a generated test draws: `thorough_count` in a thorough run, and otherwise half as many."""
    if "NEONLITE_TEST_EXAMPLES" in os.environ:
        return int(os.environ["NEONLITE_TEST_EXAMPLES"])
    return thorough_count if IS_THOROUGH else (thorough_count + 1) // 2


def is_flushed(values):
    """Return a mask of the denormal `values` if 32-bit Arm is under test, whose vector unit flushes them to zero."""
    return WITH_ARMV7 & (np.abs(values) > 0) & (np.abs(values) < np.finfo(F32).tiny)


def create_reference_interpreter(model, **settings):
    resolver = litert.OpResolverType.BUILTIN_REF
    return litert.Interpreter(model_content=model, experimental_op_resolver_type=resolver, **settings)


def create_builtin_interpreter(model, **settings):
    """Return a LiteRT interpreter with the optimized builtin kernels and without XNNPACK."""
    resolver = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return litert.Interpreter(model_content=model, experimental_op_resolver_type=resolver, **settings)


def create_default_interpreter(model, **settings):
    """Return the interpreter that a program has without NeonLite: XNNPACK, and builtin kernels for other nodes."""
    return host.Interpreter(model_content=model, **settings)


def create_host_builtin_interpreter(model):
    """Return an interpreter with the builtin kernels of the host under test, which claimed nodes fall back on."""
    resolver = host.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return host.Interpreter(model_content=model, experimental_op_resolver_type=resolver)


def create_delegated_interpreter(model, delegate=None, **settings):
    """Return an interpreter with `delegate`, by default a new one. `settings` are the interpreter's arguments."""
    COVERAGE.has_native_only_model = True
    return attach_delegate(model, delegate or neonlite.Delegate(), **settings)


def attach_delegate(model, delegate, **settings):
    """Like `create_delegated_interpreter`, for a caller that runs nothing or also runs `model` on emulated cores."""
    return host.Interpreter(model_content=model, experimental_delegates=[delegate], **settings)


def generate_random_inputs(interpreter, seed=1):
    random = np.random.default_rng(seed)
    return [
        generate_values(tuple(detail["shape"]), detail["dtype"], random) for detail in interpreter.get_input_details()
    ]


def run_inference(interpreter, inputs):
    """Resize the interpreter's inputs to the shapes of `inputs`, invoke it, and return its outputs."""
    details = interpreter.get_input_details()
    for detail, values in zip(details, inputs, strict=True):
        if tuple(detail["shape"]) != values.shape:
            interpreter.resize_tensor_input(detail["index"], values.shape)
    interpreter.allocate_tensors()
    for detail, values in zip(details, inputs):
        interpreter.set_tensor(detail["index"], values)
    interpreter.invoke()
    return [read_tensor(interpreter, detail) for detail in interpreter.get_output_details()]


def read_tensor(interpreter, detail):
    """Return the tensor that `detail` describes, even an empty one, for which `get_tensor` may raise."""
    shape = detail["shape"]
    return np.empty(shape, detail["dtype"]) if 0 in shape else interpreter.get_tensor(detail["index"])


def assert_close(actual_arrays, expected_arrays, steps=1, depth=1, magnitude=0, unbiased=True):
    """Compare two lists of arrays. If `steps` is 0, they must be equal.

    Floats may differ by the rounding error of a sum of `depth` terms, relative to the largest expected value or to
    `magnitude` if that is larger. Integers may differ by `steps`, with a mean error near zero if `unbiased` is true.
    """
    assert len(actual_arrays) == len(expected_arrays)
    for actual, expected in zip(actual_arrays, expected_arrays):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "c":
            actual, expected = (np.stack([array.real, array.imag]) for array in (actual, expected))
        if steps == 0:
            np.testing.assert_array_equal(actual, expected)
        elif expected.dtype.kind == "f":
            max_abs_value = np.abs(expected[np.isfinite(expected)]).max(initial=magnitude)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=4 * EPSILON * max_abs_value * math.sqrt(depth))
        else:
            error = actual.astype(int) - expected
            assert np.abs(error).max(initial=0) <= steps
            if unbiased:
                assert abs(error.sum()) <= 0.05 * steps * error.size + 3 * steps


def assert_same_bits(actual_arrays, expected_arrays):
    actual = [(array.shape, array.tobytes()) for array in actual_arrays]
    expected = [(array.shape, array.tobytes()) for array in expected_arrays]
    assert actual == expected


def generate_net_inputs(net, interpreter):
    """Return the values in `net.feeds` for the inputs that have them, and random values for the others."""
    indices = [detail["index"] for detail in interpreter.get_input_details()]
    return [net.feeds.get(index, values) for index, values in zip(indices, generate_random_inputs(interpreter))]


def iter_target_interpreters(net, declined=()):
    """Yield an interpreter for each target and emulated core. Only the operators in `declined` may stay on the host."""
    model = net.to_bytes()
    for target in TARGETS:
        delegate = neonlite.Delegate(target=target, cache_dir="")
        interpreter = attach_delegate(model, delegate)
        nodes = delegate.report().nodes
        assert [node.op for node in nodes if not node.delegated] == list(declined), delegate.report()
        assert len(nodes) > len(declined)
        assert any(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())
        yield interpreter
    if declined:  # A library cannot run such a model without a host.
        COVERAGE.has_native_only_model = True
        return
    for core in EMULATED_CORES:
        yield create_emulated_interpreter(core, model)


def create_emulated_interpreter(core, model):
    earlier_partitions = get_live_partitions()
    native_interpreter = attach_delegate(model, neonlite.Delegate(target=TARGETS[0], cache_dir=""))
    partitions = [partition for partition in get_live_partitions() if partition not in earlier_partitions]
    return EmulatedInterpreter(core, model, native_interpreter, partitions)


def assert_matches_reference(
    net, inputs=None, steps=1, declined=(), unbiased=True, oracle=create_reference_interpreter
):
    """Assert on every target that all nodes but `declined` are delegated, and that the outputs match the reference.

    `steps` is the tolerance of integer outputs: 0 for exact results, and over 1 only for a chain of quantized
    operators, each of which may add one. `oracle` creates the interpreter to compare with, whose outputs are returned.
    """
    reference_interpreter = oracle(net.to_bytes())
    if inputs is None:
        inputs = generate_net_inputs(net, reference_interpreter)
    expected = run_inference(reference_interpreter, inputs)
    results = [run_inference(interpreter, inputs) for interpreter in iter_target_interpreters(net, declined)]
    for result in results:
        assert_close(result, expected, steps, net.depth, net.magnitude, unbiased)
        if not {F32, C64} & set(net.dtypes):
            assert_same_bits(result, results[0])
    return expected


@contextlib.contextmanager
def disable_compilation():
    """Make partitions run on the host's kernels: they are claimed as usual, but get no program for any new shape."""

    def reject_shapes(*_):
        raise UnsupportedError("the test allows no code")

    partition_cache.MEMORY_CACHE.in_use.clear()  # Otherwise a new interpreter would get the code of an earlier one.
    with (
        mock.patch.object(partitioner._Partitioner, "_convert_for_declared_shapes", lambda *_: None),
        mock.patch.object(ProgramProvider, "compile_ahead"),
        mock.patch.object(ProgramProvider, "get_program", reject_shapes),
    ):
        yield


def load_compiled_model(model, environment):
    from ai_edge_litert.compiled_model import CompiledModel  # Older versions of LiteRT lack it.

    return CompiledModel.from_buffer(model, environment=environment)


def compute_rms_error(actual, expected):
    assert actual.shape == expected.shape
    return np.sqrt(np.mean(np.square(actual - expected)))


def load_without_host_pool(model, delegate, threads):
    """Return a delegated interpreter without XNNPACK, whose thread pool would add to the process's thread count."""
    resolver = host.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return create_delegated_interpreter(model, delegate, num_threads=threads, experimental_op_resolver_type=resolver)
