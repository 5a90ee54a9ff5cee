"""Tests that kernels fit in a small stack, and that worker threads do not depend on the default stack size."""

import re

import pytest
from neonlite.compiler.cpu.codegen.kernel_compiler import KernelCompiler
from neonlite.compiler.cpu.codegen.llvm import compile_to_object
from neonlite.compiler.cpu.pipeline import lower_and_plan_memory, optimize_and_schedule
from neonlite.compiler.settings import Settings
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import C64, F32, U8, UnsupportedError
from neonlite.kernels.cpu.axes import Strides
from neonlite.kernels.cpu.loop_nest import Kernel
from neonlite.kernels.language.builder import MAX_LOCAL_BYTES
from neonlite.kernels.targets import TARGETS, find_target
from neonlite.runtime.threads import WORKER_SCRATCH_BYTES
from support.harness import HOST, create_delegated_interpreter
from support.net import Net
from support.subprocesses import run_in_subprocess
from support.transformer import Transformer, add_low_bit_constant, build_attention

MAX_FRAME_BYTES = 32 * 1024
"""Half of the 64 KB that an invoke may use. The other half is for the host, the entry points and the driver."""


def build_fft():
    net = Net()
    return net.finish(
        net.add_op("RFFT2D", [net.add_random_input(4, 1, 2**15), net.add_ints([1, 2**15])], "Rfft2d", (C64,))
    )


def build_winograd():
    net = Net()
    return net.finish(net.add_conv(net.add_random_input(1, 8, 8, 256), 256, 256, size=3))


def build_low_bit_dense():
    net = Transformer()
    weights, _ = add_low_bit_constant(net, (1024, 4096), 4, 0)
    return net.finish(
        net.add_linear(net.add_random_input(24, 4096), net.add_op("DEQUANTIZE", [weights], output=(F32,), version=5))
    )


MODELS = {
    "fft": build_fft,
    "winograd": build_winograd,
    "low-bit dense": build_low_bit_dense,
    "attention": lambda: build_attention(64, 64, 1024, 1024),
}


def measure_frame_bytes(function, target, capfd):
    """Return the size of the compiled frame, register spills included, from LLVM's own diagnostic."""
    text = str(function.module).replace(" nounwind ", ' nounwind "warn-stack-size"="0" ')
    compile_to_object(text, *target.llvm_arguments)
    return max(map(int, re.findall(r"stack frame size \((\d+)\)", capfd.readouterr().err)), default=0)


@pytest.mark.parametrize("model_name", MODELS)
def test_compiled_frames_are_small_on_every_target(model_name, capfd):
    if model_name == "low-bit dense" and HOST == "tflite_runtime":
        pytest.skip("tflite-runtime does not load int4 weights")
    interpreter = create_delegated_interpreter(MODELS[model_name]().to_bytes())
    interpreter.allocate_tensors()
    [(_, graph)] = get_live_partitions()[-1].iter_graphs()
    scratch_sizes, frame_sizes = [], []
    for target in TARGETS:
        blocks = lower_and_plan_memory(optimize_and_schedule(graph, Settings(target))).blocks
        kernels = dict.fromkeys(launch.kernel for block in blocks for stage in block.stages for launch in stage)
        functions = [kernel.build(target.isa) for kernel in kernels]
        largest_function = max(functions, key=lambda function: function.stack_bytes + function.scratch_bytes)
        scratch_sizes.append(largest_function.scratch_bytes)
        frame_sizes.append(measure_frame_bytes(largest_function, target, capfd))
    assert max(scratch_sizes) > 64 * 1024
    assert 0 < max(frame_sizes) <= MAX_FRAME_BYTES


def create_kernel(allocation_sizes):
    class AllocatingKernel(Kernel):
        def emit(self, isa, cursor):
            for size in allocation_sizes:
                cursor.function.alloca(U8, size).store(cursor["output"].load())

    return AllocatingKernel((("output", U8),), Strides())


@pytest.mark.parametrize("allocation_sizes", [[2**20], [1000] * 300, [1] * 1200], ids=["large", "medium", "small"])
def test_a_new_kernel_cannot_allocate_a_large_frame(allocation_sizes, capfd):
    function = create_kernel(allocation_sizes).build(find_target().isa)
    assert function.stack_bytes + function.scratch_bytes >= sum(allocation_sizes)
    assert measure_frame_bytes(function, find_target(), capfd) <= MAX_LOCAL_BYTES + 256


def test_every_kernel_class_uses_the_build_method_that_limits_its_frame():
    classes = [Kernel]
    for kernel_class in classes:
        classes += kernel_class.__subclasses__()
    assert len(classes) > 10
    assert [kernel_class for kernel_class in classes if kernel_class.build is not Kernel.build] == []


def test_a_kernel_that_exceeds_the_scratch_memory_of_a_worker_is_rejected():
    compiler = KernelCompiler([create_kernel([WORKER_SCRATCH_BYTES + 1])], Settings(find_target()))
    with pytest.raises(UnsupportedError, match="bytes of scratch memory"), compiler:
        pass


def run_on_small_stacks(model_name, delegate_source):
    """Invoke `MODELS[model_name]` from a thread with a 128 KB stack, which is also the default size, as with musl.

    `delegate_source` is a Python expression that creates the delegate. Return the output of the subprocess.
    """
    return run_in_subprocess(f"""
        import ctypes, threading
        from compiler.test_stack_usage import MODELS
        from support.harness import load_without_host_pool

        model = MODELS[{model_name!r}]().to_bytes()
        single_threaded = create_delegated_interpreter(model)
        inputs = generate_random_inputs(single_threaded)
        expected = run_inference(single_threaded, inputs)
        threading.stack_size(2**23)
        libc = ctypes.CDLL(None)
        attributes = ctypes.create_string_buffer(128)
        assert libc.pthread_attr_init(attributes) == libc.pthread_attr_setstacksize(attributes, 128 * 1024) == 0
        assert libc.pthread_setattr_default_np(attributes) == 0
        interpreter = load_without_host_pool(model, {delegate_source}, threads=3)
        run_inference(interpreter, inputs)

        def invoke_repeatedly():
            for _ in range(10):
                assert_same_bits(run_inference(interpreter, inputs), expected)
            print("finished")

        threading.stack_size(128 * 1024)
        thread = threading.Thread(target=invoke_repeatedly)
        thread.start()
        thread.join()
    """)


@pytest.mark.parametrize("model_name", ["fft", "attention"])
def test_the_delegate_runs_on_small_stacks(model_name):
    assert run_on_small_stacks(model_name, "neonlite.Delegate(disable_tflite_runtime_fallback=True)") == ["finished"]


def test_an_exported_library_runs_on_small_stacks(export):
    delegate_source = f"host.load_delegate({str(export(build_fft()))!r}, {{'disable-tflite-runtime-fallback': 'true'}})"
    assert run_on_small_stacks("fft", delegate_source) == ["finished"]
