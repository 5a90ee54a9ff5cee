"""Corrupts models at random. If the host alone survives one, it must also survive with NeonLite attached."""

import math
import os
import resource
import signal
import sys
from pathlib import Path

import neonlite
import numpy as np
from neonlite.converter.operators import OPERATORS

from support.harness import create_delegated_interpreter, host
from support.models import build_small_network
from support.operator_generators import GENERATORS, SeededCase, generate_model

EXTREME_INTEGERS = (0, -1, 1, 2, 3, 7, 1000, 2**15, 2**20, 2**30, 2**31 - 1, -(2**31))
MEMORY_LIMIT_BYTES, CPU_LIMIT_SECONDS, MAX_INVOKED_ELEMENTS = 2**30, 10, 10**5


def build_corrupted_model(seed):
    """Return a one-operator model with corrupted shapes, buffers, options or operands, and a description."""
    names = list(GENERATORS)
    name = names[seed % len(names)]
    net = generate_model(SeededCase(name, OPERATORS[name].types[seed // len(names) % len(OPERATORS[name].types)], seed))
    [*_, operator], applied_kinds = net.subgraph.operators, []
    while not applied_kinds or net.draw_int(0, 2) == 0:
        tensor = net.draw_choice(net.subgraph.tensors)
        number = net.draw_choice(EXTREME_INTEGERS)
        buffer = net._model.buffers[tensor.buffer]
        quantization = tensor.quantization
        kind = net.draw_int(0, 9)
        if kind < 2 and tensor.shape:
            tensor.shape[net.draw_int(0, len(tensor.shape) - 1)] = number
        elif kind == 2:
            tensor.shape = net.draw_choice([tensor.shape[1:], [1, *tensor.shape], [1] * 40 + tensor.shape])
        elif kind == 3 and tensor.buffer:
            buffer.data = buffer.data[: len(buffer.data) // 2]
        elif kind in (4, 5) and tensor.buffer and len(buffer.data) >= 4:
            buffer.data, start = buffer.data.copy(), 4 * net.draw_int(0, len(buffer.data) // 4 - 1)
            buffer.data[start : start + 4] = np.array([number], np.int32).view(np.uint8)
        elif kind == 6 and quantization:
            field, value = net.draw_choice(
                [("scale", [x]) for x in (0.0, -1.0, math.inf, math.nan, 1e-44, 1e38)]
                + [("zeroPoint", [number]), ("zeroPoint", []), ("scale", [1.0] * 3), ("quantizedDimension", number)]
            )
            setattr(quantization, field, value)
        elif (
            kind == 7
            and operator.builtinOptions
            and (fields := [key for key, old in vars(operator.builtinOptions).items() if type(old) is int])
        ):
            field = net.draw_choice(fields)
            setattr(
                operator.builtinOptions,
                field,
                number if "stride" in field or "ilter" in field or "Factor" in field else number % 100,
            )
        elif kind == 8:
            operator.inputs = net.draw_choice(
                [operator.inputs[1:], operator.inputs[::-1], [-1, *operator.inputs[1:]], operator.inputs * 2]
            )
        elif kind == 9:
            tensor.type = net.draw_int(0, 10)
        else:
            continue
        applied_kinds.append(kind)
    return net.to_bytes(), f"{name}, corruption of kinds {applied_kinds}"


def run_in_limited_child(model, uses_delegate):
    """Load and invoke `model` in a child with limits on memory and CPU time, and return its exit status.

    An exception counts as success. The status is 3 if NeonLite declined a node because of an internal failure.
    """
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 0
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        for signal_number in (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE):
            signal.signal(signal_number, signal.SIG_DFL)
        used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        for limit, value in (
            (resource.RLIMIT_AS, used_bytes + MEMORY_LIMIT_BYTES),
            (resource.RLIMIT_CPU, CPU_LIMIT_SECONDS),
            (resource.RLIMIT_CORE, 0),
        ):
            resource.setrlimit(limit, (value, value))
        delegate = neonlite.Delegate(cache_dir="")
        interpreter = host.Interpreter(model_content=model, experimental_delegates=[delegate] if uses_delegate else [])
        if any("NeonLite" in node.reason for node in delegate.report().nodes):
            status = 3
        interpreter.allocate_tensors()
        io_details = (*interpreter.get_input_details(), *interpreter.get_output_details())
        if all(math.prod(detail["shape"].tolist()) < MAX_INVOKED_ELEMENTS for detail in io_details):
            for detail in interpreter.get_input_details():
                interpreter.set_tensor(detail["index"], np.ones(detail["shape"], detail["dtype"]))
            interpreter.invoke()
    finally:
        os._exit(status)


def iter_failures(seeds):
    """Yield a description of each crash, hang or internal failure that occurs only with NeonLite attached."""
    sys.frozen = True  # NeonLite then compiles in process, so that a child need not start workers of its own.
    # This loads LLVM once for all the children.
    create_delegated_interpreter(build_small_network().to_bytes(), neonlite.Delegate(cache_dir=""))
    for seed in seeds:
        model, description = build_corrupted_model(seed)
        status = run_in_limited_child(model, uses_delegate=True)
        if status and run_in_limited_child(model, uses_delegate=False) == 0:
            yield f"seed {seed}: {description}: status {status}"
