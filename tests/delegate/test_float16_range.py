"""A value that leaves the range of float16 never reaches the user, and only the affected layers go back to float32."""

import neonlite
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from neonlite.cli.model import Model
from neonlite.compiler.settings import TunedChoices
from neonlite.converter.writer import OMITTED_INPUT, RELU6
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.delegate.execution.range_guard import MAX_RECOMPILATIONS
from neonlite.delegate.options import parse_options
from neonlite.delegate.tuning import Tuning, format_target
from neonlite.export.library import ExportRequest, write_library
from neonlite.graph.tensor import BOOL, F32, I32
from neonlite.kernels.cpu.range_flags import TINY_MAGNITUDE
from neonlite.kernels.targets import find_target
from support.c_interface import LibraryInstance
from support.control_flow import ControlFlowNet
from support.emulation import EMULATED_CORES, TARGETS_BY_CORE, get_emulator
from support.emulator_server import deserialize_arrays, serialize_arrays
from support.float16_models import serialize_as_float16
from support.harness import (
    HOST,
    create_delegated_interpreter,
    create_reference_interpreter,
    load_compiled_model,
    run_inference,
)
from support.invocation import declare_inferred_shapes
from support.libraries import load_with_library
from support.markers import requires_litert
from support.net import Net, build_window_fields, generate_values

pytestmark = pytest.mark.usefixtures("float16_target")

CHANNELS = 16
FLOAT32_ERROR, FLOAT16_ERROR = 1e-5, 1e-2
"""The bounds on the largest error in each precision, relative to the largest expected value."""


def add_scaled_dense(net, x, gain=1.0, **fields):
    """Add a dense layer without a bias, whose outputs are about `gain` times as large as its inputs."""
    weights = generate_values((CHANNELS, CHANNELS), F32, net.random) * np.float32(gain / (2 * CHANNELS**0.5))
    return net.add_op("FULLY_CONNECTED", [x, net.add_constant(weights), OMITTED_INPUT], "FullyConnected", **fields)


def build_chain(*gains, rows=3, **fields):
    """Return a net of dense layers with these `gains`, and the names of their outputs."""
    net = Net()
    tensors = [net.add_random_input(rows, CHANNELS)]
    for gain in gains:
        tensors.append(add_scaled_dense(net, tensors[-1], gain, **fields))
    return net.finish(tensors[-1]), [f"t{index}" for index in tensors[1:]]


def generate_input(scale=1.0, rows=3):
    return generate_values((rows, CHANNELS), F32, np.random.default_rng(1)) * np.float32(scale / 2)


def measure_error(actual_arrays, expected_arrays):
    pairs = zip(actual_arrays, expected_arrays, strict=True)
    return max(np.abs(actual - expected).max() / np.abs(expected).max() for actual, expected in pairs)


class Float16Session:
    """Runs `net` with float16 arithmetic, in step with the reference kernels."""

    def __init__(self, net, **options):
        self.delegate = neonlite.Delegate({"reduce_fp32_to_fp16": True, **options})
        self.interpreter = create_delegated_interpreter(net.to_bytes(), self.delegate)
        self.reference = create_reference_interpreter(net.to_bytes())

    def measure_error(self, *inputs):
        return measure_error(run_inference(self.interpreter, inputs), run_inference(self.reference, inputs))

    def assert_runs_float16(self, *inputs):
        assert FLOAT32_ERROR < self.measure_error(*inputs) < FLOAT16_ERROR

    def assert_runs_float32(self, *inputs):
        assert self.measure_error(*inputs) < FLOAT32_ERROR

    @property
    def float32_layers(self):
        return set(self.delegate.report().float32_layers)


def list_range_warnings(caplog):
    return [record.getMessage() for record in caplog.records if "range of float16" in record.getMessage()]


@pytest.mark.kernels
def test_only_the_layer_that_overflows_goes_back_to_float32(caplog):
    net, names = build_chain(1, 1000, 0.001, 1, 1)
    session = Float16Session(net)
    session.assert_runs_float16(generate_input())
    assert not session.float32_layers
    session.assert_runs_float32(generate_input(300))
    assert session.float32_layers == {names[1]} and names[1] in str(session.delegate.report())
    for scale in (300, 1, 300):
        session.assert_runs_float16(generate_input(scale))
    assert session.delegate.report().program_count == 3
    [warning] = list_range_warnings(caplog)
    assert repr(names[1]) in warning


def test_an_overflow_that_a_clamp_hides_is_found():
    net = Net()
    weights = np.full((CHANNELS, CHANNELS), 200, F32)
    weights[:, CHANNELS // 2 :] = -200  # The partial sums overflow, and the total is small.
    operands = [net.add_constant(weights), net.add_constant(np.ones(CHANNELS, F32))]
    x = net.add_random_input(3, CHANNELS)
    net.finish(net.add_op("FULLY_CONNECTED", [x, *operands], "FullyConnected", fusedActivationFunction=RELU6))
    session = Float16Session(net)
    for _ in range(2):
        session.assert_runs_float32(np.full((3, CHANNELS), 400, F32))
    assert session.float32_layers


@pytest.mark.parametrize("scale", [1e6, 1e-6, 1e-12])
def test_all_layers_that_are_out_of_range_are_found_at_once(scale, caplog):
    net, names = build_chain(1, 1, 1, 1)
    session = Float16Session(net)
    for _ in range(3):
        session.assert_runs_float32(generate_input(scale))
    assert session.float32_layers >= set(names) and len(list_range_warnings(caplog)) == 1


def test_a_tiny_intermediate_tensor_is_found():
    net, names = build_chain(0.001, 0.001, 1000, 1000, 1)
    session = Float16Session(net)
    session.assert_runs_float32(generate_input())
    session.assert_runs_float16(generate_input())
    assert session.float32_layers == {names[1]}


def test_zeros_infinities_and_a_few_tiny_values_stay_in_float16():
    net, _ = build_chain(1, 1)
    session = Float16Session(net)
    assert not run_inference(session.interpreter, [generate_input(0)])[0].any()
    values = generate_input(1e-7)
    values[-1, -1] = 1
    session.assert_runs_float16(values)
    values[0, 0], values[1, 1] = np.inf, np.nan
    [actual] = run_inference(session.interpreter, [values])
    [expected] = run_inference(create_delegated_interpreter(net.to_bytes()), [values])
    np.testing.assert_allclose(actual, expected, atol=FLOAT16_ERROR)
    assert not session.float32_layers and session.delegate.report().program_count == 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_value_does_not_hide_a_tiny_tensor(value):
    session = Float16Session(build_chain(1, 1)[0])
    values = generate_input(1e-7)
    values[0, 0] = value
    [expected] = run_inference(session.reference, [values])
    for _ in range(2):
        [actual] = run_inference(session.interpreter, [values])
        assert not np.isfinite(actual[0]).any() and measure_error([actual[1:]], [expected[1:]]) < FLOAT32_ERROR


def test_a_clamp_to_a_subnormal_bound_is_found_despite_a_bias():
    net = Net()
    x = net.add_op("RELU", [net.add_dense(net.add_random_input(3, CHANNELS), CHANNELS, CHANNELS)])
    clamped = net.add_op("MINIMUM", [x, net.add_constant(np.float32([1e-7]))])
    session = Float16Session(net.finish(add_scaled_dense(net, clamped, 1000)))
    for _ in range(2):
        session.assert_runs_float32(generate_input())
    assert f"t{clamped}" in session.float32_layers


def test_a_winograd_convolution_has_a_higher_bound_for_tiny_outputs():
    net, shape = Net(), (1, 12, 12, 2 * CHANNELS)
    weights = net.random.standard_normal((2 * CHANNELS, 3, 3, 2 * CHANNELS), F32) / 17
    operands = [net.add_random_input(*shape), net.add_constant(weights), net.add_constant(np.zeros(2 * CHANNELS, F32))]
    net.finish(net.add_op("CONV_2D", operands, "Conv2D", **build_window_fields()))
    session, values = Float16Session(net), net.random.standard_normal(shape, F32)
    assert FLOAT32_ERROR < session.measure_error(values / 100) < FLOAT16_ERROR and not session.float32_layers
    values *= 2e-4
    assert np.abs(run_inference(session.reference, [values])[0]).max() > TINY_MAGNITUDE
    session.assert_runs_float32(values)


def test_repeated_overflows_end_with_the_whole_partition_in_float32():
    net = Net()
    inputs = [net.add_random_input(3, CHANNELS) for _ in range(MAX_RECOMPILATIONS + 2)]
    session = Float16Session(net.finish(*(add_scaled_dense(net, x) for x in inputs)))
    for position in range(MAX_RECOMPILATIONS + 1):
        session.assert_runs_float32(*(generate_input(1e6 if x == inputs[position] else 1) for x in inputs))
    session.assert_runs_float32(*(generate_input() for _ in inputs))


@pytest.mark.parametrize("row", [0, 1499, 2999])
def test_an_overflow_is_found_on_any_thread_and_for_any_shape(row, caplog):
    session = Float16Session(build_chain(1, 1)[0], number_of_threads=3)
    values = generate_input(rows=3000)
    session.assert_runs_float16(values)
    values[row] *= 1e5
    session.assert_runs_float32(values)
    assert session.measure_error(values[max(row - 2, 0) : row + 3]) < FLOAT16_ERROR
    assert len(list_range_warnings(caplog)) == 1


@pytest.mark.falls_back
def test_the_host_runs_while_the_float32_program_is_compiled():
    net, _ = build_chain(1, 1)
    first = Float16Session(net)  # It puts the float16 program in the cache.
    session = Float16Session(net, wait_for_compile=False)
    for each in (first, session):
        each.assert_runs_float16(generate_input())
    session.assert_runs_float32(generate_input(1e6))
    assert session.float32_layers


def test_a_repeated_run_updates_a_variable_once():
    net = ControlFlowNet()
    net.add_variable_initializer(total=generate_input())
    x, handle = net.add_random_input(3, CHANNELS), net.add_var_handle()
    total = net.add_sum(net.add_read_variable(handle, (3, CHANNELS)), add_scaled_dense(net, x))
    net.add_assign_variable(handle, total)
    session = Float16Session(net.finish(net.add_op("NEG", [total])))
    session.assert_runs_float16(generate_input())
    for scale in (1e6, 1e6, 1):
        session.assert_runs_float32(generate_input(scale))


def test_a_loop_that_waits_for_an_infinity_to_shrink_ends():
    net = ControlFlowNet()
    x = add_scaled_dense(net, net.add_random_input(3, CHANNELS))

    def build_condition(y):
        largest = net.add_op("REDUCE_MAX", [y, net.add_ints([0, 1])], "Reducer")
        return net.add_op("LESS_EQUAL", [net.add_constant(np.ones((), F32)), largest], output=(BOOL,))

    def build_body(y):
        return [net.add_op("MUL", [y, net.add_constant(np.full((), 0.5, F32))], "Mul")]

    values = generate_input()
    values[0, 0] = 1e6
    Float16Session(net.finish(*net.add_while([x], build_condition, build_body))).assert_runs_float32(values)


def test_an_invalid_index_is_still_reported():
    net = Net()
    x, indices = net.add_random_input(3, CHANNELS), net.add_random_input(1, dtype=I32)
    session = Float16Session(net.finish(add_scaled_dense(net, net.add_op("GATHER", [x, indices], "Gather"))))
    with pytest.raises(RuntimeError, match="GATHER"):
        run_inference(session.interpreter, [generate_input(), np.array([3], I32)])
    session.assert_runs_float32(generate_input(1e6), np.array([2], I32))


def build_cache_update():
    """Return a net whose output is its input, with the first row replaced by a function of that row."""
    net = Net()
    cache = net.add_random_input(3, CHANNELS)
    row = add_scaled_dense(net, net.add_op("SLICE", [cache, net.add_ints([0, 0]), net.add_ints([1, CHANNELS])]))
    return net.finish(net.add_op("DYNAMIC_UPDATE_SLICE", [cache, row, net.add_ints([0, 0])]))


@pytest.mark.parametrize("net", [build_chain(1)[0], build_cache_update()], ids=["dense", "update"])
def test_a_repeated_run_reads_the_original_of_an_aliased_input(net):
    session = Float16Session(net)
    session.interpreter.allocate_tensors()
    buffer = generate_input(1e6)
    expected = run_inference(session.reference, [buffer])
    for details in (*session.interpreter.get_input_details(), *session.interpreter.get_output_details()):
        neonlite.import_memory(session.interpreter, details["index"], buffer)
    session.interpreter.invoke()
    assert measure_error([buffer], expected) < FLOAT32_ERROR and session.float32_layers


def test_another_interpreter_of_the_model_starts_in_float16():
    net, _ = build_chain(1, 1)
    first, second = Float16Session(net), Float16Session(net)
    first.assert_runs_float32(generate_input(1e6))
    second.assert_runs_float16(generate_input())


def test_profiling_repeats_a_run_too():
    session = Float16Session(build_chain(1, 1)[0], enable_internal_profiling=True)
    session.assert_runs_float16(generate_input())
    session.assert_runs_float32(generate_input(1e6))


def export_float16_library(net, model_path, **options):
    model_path.write_bytes(net.to_bytes())
    library_path = model_path.with_suffix(".so")
    parsed_options = parse_options({"reduce-fp32-to-fp16": True, **options}, allow_cross_compile=True)
    write_library(ExportRequest(model_path, library_path, "neonlite_model", [parsed_options], {}))
    return library_path


def assert_switches_to_float32(net, run_library, scale):
    reference = create_reference_interpreter(net.to_bytes())
    inputs = [[generate_input(factor)] for factor in (1, scale, 1)]
    errors = [measure_error(run_library(values), run_inference(reference, values)) for values in inputs]
    assert max(errors[1:]) < FLOAT32_ERROR < errors[0] < FLOAT16_ERROR


def test_a_library_switches_to_its_float32_program(tmp_path, capfd):
    net, _ = build_chain(1, 1)
    library_path = export_float16_library(net, tmp_path / "model.tflite")
    assert_switches_to_float32(net, LibraryInstance(library_path).run, 1e6)
    interpreter = load_with_library(library_path, net, {})
    assert_switches_to_float32(net, lambda inputs: run_inference(interpreter, inputs), 1e-6)
    assert capfd.readouterr().err.count("range of float16") == 2


requires_emulated_float16 = pytest.mark.skipif(
    "cortex-a76" not in EMULATED_CORES, reason="it needs an emulated core with float16 arithmetic"
)


def load_emulated_library(net):
    """Return a function that runs `net` in float16 on an emulated Cortex-A76."""
    emulator = get_emulator("cortex-a76")
    model_path = emulator.create_path(".tflite")
    library_path = export_float16_library(net, model_path, target=TARGETS_BY_CORE["cortex-a76"])

    def run_library(inputs):
        outputs = emulator.call("run_model", str(library_path), str(model_path), serialize_arrays(inputs))
        return deserialize_arrays(outputs)

    return run_library


@pytest.mark.kernels
@requires_emulated_float16
@pytest.mark.parametrize("scale", [1e4, 1e-6])
def test_arm_raises_the_exceptions(scale):
    net, _ = build_chain(100, 0.01)
    assert_switches_to_float32(net, load_emulated_library(net), scale)


@pytest.mark.kernels
@requires_emulated_float16
def test_an_attention_mask_is_not_an_overflow():
    net = Net()
    x, mask = net.add_random_input(9, CHANNELS), net.add_random_input(9, 9)
    queries, keys, values = (add_scaled_dense(net, x, 0.5) for _ in range(3))
    logits = net.add_op("BATCH_MATMUL", [queries, keys], "BatchMatMul", adjY=True)
    weights = net.add_op("SOFTMAX", [net.add_op("ADD", [logits, mask], "Add")], "Softmax", beta=1.0)
    net.finish(net.add_op("BATCH_MATMUL", [weights, values], "BatchMatMul"))
    run_library, reference = load_emulated_library(net), create_reference_interpreter(net.to_bytes())
    for mask_value in (-1e9, -np.inf, np.finfo(F32).min):
        inputs = [generate_input(rows=9), np.triu(np.full((9, 9), mask_value, F32), 1)]
        assert FLOAT32_ERROR < measure_error(run_library(inputs), run_inference(reference, inputs)) < FLOAT16_ERROR


def serialize_with_metadata(net, value):
    net.add_constant(np.frombuffer(value, np.uint8))
    metadata = schema.MetadataT()
    metadata.name, metadata.buffer = "reduced_precision_support", net.subgraph.tensors.pop().buffer
    net._model.metadata = [metadata]
    return net.to_bytes()


def is_compiled_for_float16(model, **options):
    interpreter = create_delegated_interpreter(model, neonlite.Delegate(**options))
    interpreter.allocate_tensors()
    return get_live_partitions()[-1].plans.current.executable.compiled.program.checks_range


@pytest.mark.parametrize(
    ("value", "is_allowed"),
    [
        *((value, True) for value in (b"fp16accfp16", b"bf16fp16accfp16", b"fp16bf16accfp16")),
        *((value, False) for value in (b"fp16accfp32", b"bf16accfp16", b"accfp16", b"fp16accfp16\0", b"fp16")),
    ],
)
def test_metadata_turns_float16_on_as_in_xnnpack(value, is_allowed):
    assert is_compiled_for_float16(serialize_with_metadata(build_chain(1)[0], value)) == is_allowed


def test_the_option_overrides_the_metadata():
    model = serialize_with_metadata(build_chain(1)[0], b"fp16accfp16")
    assert not is_compiled_for_float16(model, reduce_fp32_to_fp16=False)


@requires_litert
def test_float16_tensors_turn_float16_on():
    model = serialize_as_float16(build_chain(1, 1)[0])
    assert is_compiled_for_float16(model) and not is_compiled_for_float16(model, reduce_fp32_to_fp16=False)


def test_a_layer_that_a_tuning_file_lists_goes_back_too(save_model, tmp_path):
    net, names = build_chain(1, 1000, 0.001, 1)
    tuned = TunedChoices(float16=(names[1], names[3]))
    Tuning("model", Model(save_model(net)).checksums, format_target(find_target()), None, tuned).write(tmp_path / "t")
    session = Float16Session(net, reduce_fp32_to_fp16=None, tuning=tmp_path / "t")
    session.assert_runs_float32(generate_input(300))
    session.assert_runs_float16(generate_input(300))
    assert session.float32_layers == {names[1]}


def test_tiny_probabilities_keep_their_precision():
    net = Net()
    weights = net.add_constant(generate_values((CHANNELS, CHANNELS), F32, net.random) / 64)
    operands = [net.add_random_input(3, CHANNELS), weights, net.add_constant(np.full(CHANNELS, -18, F32))]
    net.finish(net.add_op("LOGISTIC", [net.add_op("FULLY_CONNECTED", operands, "FullyConnected")]))
    # Logits near -18 are 2**-6 apart in float16, and that is the relative error of their exponentials.
    assert Float16Session(net).measure_error(generate_input()) < 4 * 2**-6


@pytest.mark.skipif(HOST != "ai_edge_litert", reason="only LiteRT has CompiledModel")
def test_a_compiled_model_repeats_a_run():
    net, _ = build_chain(1, 1)
    compiled = load_compiled_model(
        declare_inferred_shapes(net).to_bytes(), neonlite.environment(reduce_fp32_to_fp16=True)
    )
    inputs, outputs = compiled.create_input_buffers(0), compiled.create_output_buffers(0)

    def run_compiled(arrays):
        inputs[0].write(arrays[0])
        compiled.run_by_index(0, inputs, outputs)
        return [outputs[0].read(3 * CHANNELS, F32).reshape(3, CHANNELS)]

    assert_switches_to_float32(net, run_compiled, 1e6)
