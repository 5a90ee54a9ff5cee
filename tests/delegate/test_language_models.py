"""Language models under `CompiledModel` and signature runners, with KV caches that are updated in place."""

import gc
import mmap

import neonlite
import numpy as np
import pytest
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.delegate.native.records import GrowableBuffer
from neonlite.graph.tensor import F32, I32
from neonlite.runtime.memory import allocate
from neonlite.runtime.process.libc import libc
from support.harness import (
    assert_close,
    create_builtin_interpreter,
    create_delegated_interpreter,
    disable_compilation,
    load_compiled_model,
)
from support.invocation import declare_shapes
from support.markers import requires_litert
from support.net import generate_values
from support.subprocesses import run_in_subprocess
from support.transformer import LENGTH, VOCABULARY_SIZE, Transformer, build_language_model, build_rolling_state

pytestmark = requires_litert
CACHE_NAMES = ("kv_cache_k", "kv_cache_v")
CACHE_SHAPE = (1, LENGTH, 2, 8)
CALLS = [("prefill_8", 0, 8), ("prefill_8", 8, 16), *(("decode", start, start + 1) for start in range(16, 22))]
"""The signature name, and the start and end of the token range, of each call."""
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY_SIZE, LENGTH).astype(I32)


def iter_calls():
    """Yield the signature name and the inputs, other than the caches, of each call in `CALLS`."""
    for signature, start, end in CALLS:
        yield signature, {"tokens": TOKENS[None, start:end], "input_pos": np.arange(start, end, dtype=I32)}


def iter_expected_logits(model):
    interpreter = create_builtin_interpreter(model)
    caches = {name: np.zeros(CACHE_SHAPE, F32) for name in CACHE_NAMES}
    for signature, inputs in iter_calls():
        caches = interpreter.get_signature_runner(signature)(**inputs, **caches)
        yield caches.pop("logits")


def test_compiled_model_is_fully_delegated_and_updates_its_caches_in_place():
    model = build_language_model().to_bytes()
    environment = neonlite.environment(number_of_threads=2)
    compiled_model = load_compiled_model(model, environment)
    caches = {name: compiled_model.create_input_buffer_by_name("decode", name) for name in CACHE_NAMES}
    for buffer in caches.values():
        buffer.write(np.full(CACHE_SHAPE, np.nan, F32))  # No key is read before it has been written.
    for (signature, values), expected in zip(iter_calls(), iter_expected_logits(model)):
        inputs = {name: compiled_model.create_input_buffer_by_name(signature, name) for name in values}
        for name, value in values.items():
            inputs[name].write(value)
        logits = compiled_model.create_output_buffer_by_name(signature, "logits")
        compiled_model.run_by_name(signature, inputs | caches, caches | {"logits": logits})
        assert_close([logits.read(expected.size, F32).reshape(expected.shape)], [expected], depth=1000)
    nodes = environment.report().nodes
    assert compiled_model.is_fully_accelerated() and nodes and all(node.delegated for node in nodes)
    for partition in get_live_partitions()[-6:]:
        copies = partition.binding.record.input_copies
        assert not any((copies + index).read(GrowableBuffer.memory) for index in range(len(partition.spec.inputs)))


def build_read_and_update():
    """Return a net that reads the slice of its state that it also overwrites."""
    net = Transformer()
    state, update = net.add_random_input(6), net.add_random_input(2)
    dropped = net.add_op("NEG", [net.add_op("SLICE", [state, net.add_ints([4]), net.add_ints([2])])])
    next_state = net.add_op("DYNAMIC_UPDATE_SLICE", [state, update, net.add_ints([4])])
    declare_shapes(net, {next_state: [6], dropped: [2]})
    return net.add_signature("roll", {"state": state, "new": update}, {"state": next_state, "dropped": dropped})


@pytest.mark.parametrize("build", [build_rolling_state, build_read_and_update])
@pytest.mark.parametrize("interface", ["CompiledModel", "runner", "interpreter"])
def test_output_may_alias_an_input(build, interface):
    model = build().to_bytes()
    state, update = np.arange(6, dtype=F32), np.float32([7, 8])
    expected = create_builtin_interpreter(model).get_signature_runner()(state=state, new=update)
    if interface == "CompiledModel":
        compiled_model = load_compiled_model(model, neonlite.environment())
        inputs = {name: compiled_model.create_input_buffer_by_name("roll", name) for name in ("state", "new")}
        inputs["state"].write(state)
        inputs["new"].write(update)
        outputs = {"state": inputs["state"], "dropped": compiled_model.create_output_buffer_by_name("roll", "dropped")}
        compiled_model.run_by_name("roll", inputs, outputs)
        actual = {name: outputs[name].read(value.size, F32) for name, value in expected.items()}
    elif interface == "runner":
        runner = create_delegated_interpreter(model).get_signature_runner()
        neonlite.import_memory(runner, "state", state)
        actual = runner(new=update)
    else:
        interpreter = create_delegated_interpreter(model)
        state_index, dropped_index = (detail["index"] for detail in interpreter.get_output_details())
        for index, buffer in ((0, state), (state_index, state), (1, update)):
            neonlite.import_memory(interpreter, index, buffer)
        interpreter.invoke()
        actual = {"state": state, "dropped": interpreter.get_tensor(dropped_index)}
    np.testing.assert_equal(actual, expected)


def test_environments_have_separate_options_and_reject_unknown_ones():
    model = build_rolling_state().to_bytes()
    default_environment = neonlite.environment()
    limited_environment = neonlite.environment({"last-delegate-node-index": 1})
    models = [load_compiled_model(model, environment) for environment in (limited_environment, default_environment)]
    assert sum(node.delegated for node in default_environment.report().nodes) == 5
    assert sum(node.delegated for node in limited_environment.report().nodes) == 2
    with pytest.raises(ValueError, match="number-of-threads"):
        neonlite.environment(number_of_thread=2)
    del default_environment, limited_environment
    gc.collect()
    assert models[1].create_input_buffer_by_name("roll", "state")


def test_litert_loads_the_accelerator_from_its_directory():
    script = """
        from ai_edge_litert.environment import Environment
        from support.harness import load_compiled_model
        from support.transformer import build_rolling_state
        environment = Environment.create(runtime_path=neonlite.accelerator_folder())
        model = load_compiled_model(build_rolling_state().to_bytes(), environment)
        metrics = {entry["accelerator_name"]: entry for entry in model.get_delegation_metrics()["accelerators"]}
        print(metrics["NeonLite"]["delegated_node_count"])
    """
    assert run_in_subprocess(script) == ["5"]
    assert run_in_subprocess(script, NEONLITE_OPTIONS="last-delegate-node-index:1; backends:CpuAcc") == ["2"]


def test_litert_does_not_load_its_gpu_library_which_armv8_0_cannot_run():
    script = """
        from support.harness import load_compiled_model
        from support.transformer import build_rolling_state
        model = load_compiled_model(build_rolling_state().to_bytes(), neonlite.environment())
        maps = open("/proc/self/maps").read()
        print("libLiteRtGpuAccelerator" in maps, "WebGpu" in maps)
    """
    assert run_in_subprocess(script) == ["True", "False"]


def create_runners_with_caches(interpreter):
    """Return a runner for each signature, and the cache arrays that all of them have imported. Both are by name."""
    caches = {name: np.zeros(CACHE_SHAPE, F32) for name in CACHE_NAMES}
    runners = {name: interpreter.get_signature_runner(name) for name in ("prefill_8", "decode")}
    for runner in runners.values():
        for name, cache in caches.items():
            neonlite.import_memory(runner, name, cache)
    return runners, caches


@pytest.mark.parametrize("passes_caches", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"last_delegate_node_index": 9},
        pytest.param({"first_delegate_node_index": 999}, marks=pytest.mark.nothing_delegated),
    ],
    ids=str,
)
def test_runners_share_imported_caches(options, passes_caches):
    model = build_language_model().to_bytes()
    runners, caches = create_runners_with_caches(create_delegated_interpreter(model, neonlite.Delegate(**options)))
    for (signature, inputs), expected in zip(iter_calls(), iter_expected_logits(model)):
        results = runners[signature](**inputs, **(caches if passes_caches else {}))
        assert_close([results["logits"]], [expected], depth=1000)
        assert all(np.shares_memory(results[name], caches[name]) for name in CACHE_NAMES)
    assert bool(runners["decode"].neonlite_imports._cached_bindings) == (not options)


@pytest.mark.falls_back
def test_imported_caches_are_correct_on_the_host_kernels():
    model = build_language_model(seed=1).to_bytes()
    with disable_compilation():
        runners, _ = create_runners_with_caches(create_delegated_interpreter(model, neonlite.Delegate(cache_dir="")))
        for (signature, inputs), expected in zip(iter_calls(), iter_expected_logits(model)):
            assert_close([runners[signature](**inputs)["logits"]], [expected], depth=1000)


def test_cache_update_writes_only_the_updated_slice():
    """Each row of the cache is one page, and all rows but the updated one are read-only."""
    net = Transformer()
    row_length = mmap.PAGESIZE // 4
    cache, row = net.add_random_input(4, row_length), net.add_random_input(1, row_length)
    origin = net.add_input((2,), I32)
    updated_cache = net.add_op("DYNAMIC_UPDATE_SLICE", [cache, row, origin])
    net.add_signature("update", {"cache": cache, "row": row, "origin": origin}, {"cache": updated_cache})
    runner = create_delegated_interpreter(net.to_bytes()).get_signature_runner()
    buffer = allocate(4 * mmap.PAGESIZE).view(F32)
    neonlite.import_memory(runner, "cache", buffer)
    assert libc.mprotect(buffer.ctypes.data, 3 * mmap.PAGESIZE, mmap.PROT_READ) == 0
    for value in (1, 2):
        runner(row=np.full((1, row_length), value, F32), origin=np.array([3, 0], I32))
        assert buffer.reshape(4, row_length).mean(axis=1).tolist() == [0, 0, 0, value]


def test_runner_imports_are_private_to_the_runner_and_can_be_released():
    interpreter = create_delegated_interpreter(build_rolling_state().to_bytes())
    state, update = np.arange(6, dtype=F32), np.float32([7, 8])
    runner, other_runner = interpreter.get_signature_runner(), interpreter.get_signature_runner()
    neonlite.import_memory(runner, "state", state)
    for _ in range(2):
        runner(new=update)
    other_runner(state=np.ones(6, F32), new=update)
    assert state.tolist() == [-7, -8, -7, -8, 0, 1]
    assert runner(new=update, state=np.zeros(6, F32))["state"].tolist() == state.tolist() == [-7, -8, 0, 0, 0, 0]
    with pytest.raises(ValueError, match="'new' is neither given"):
        runner()
    with pytest.raises(ValueError, match="no input 'old'"):
        runner(new=update, old=update)
    with pytest.raises(neonlite.MemoryImportError, match="no input or output 'other'"):
        neonlite.import_memory(runner, "other", state)
    neonlite.import_memory(runner, "state", None)
    outputs = runner(new=update, state=generate_values(6, F32, np.random.default_rng(0)))
    assert not np.shares_memory(outputs["state"], state)
