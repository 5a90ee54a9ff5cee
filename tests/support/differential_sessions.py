"""Makes each call on a NeonLite interpreter and on two baseline interpreters, and compares the results.

The baselines are the default interpreter and the builtin kernels without XNNPACK. Where they differ, the behaviour is
unspecified: XNNPACK copies some constants, and reorders independent nodes around one that fails. A session then
compares nothing, and reloads the model.
"""

import contextlib
from typing import NamedTuple

import neonlite
import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from neonlite.graph.tensor import F32, I32

from support.harness import (
    HOST,
    create_default_interpreter,
    create_delegated_interpreter,
    create_host_builtin_interpreter,
    disable_compilation,
)
from support.stateful_models import COLUMN_COUNT, LARGE_ROW_COUNT, MAX_INPUT_VALUE

LSTM_TOLERANCE = 1e-5
"""Outputs are below 1, and the approximations of the activation functions differ by a few 1e-7 in each step."""
HOST_NODE_REASON = "fused activation"
"""Part of the reason that is reported for a node from `Net.add_unsupported_op`."""
MAX_FEEDBACK_VALUE = 256
"""An aliased output with a larger element is not used as the next input, since sums could become inexact."""


class Feed(NamedTuple):
    """Determines the values of all inputs."""

    seed: int
    row_index: int
    count: int
    condition: bool
    is_negative: bool
    """Whether all matrix inputs are negative, which makes masks and NMS results empty."""


class Failure(NamedTuple):
    """A call that has raised. Messages differ between kernels, so only the exception's type is compared."""

    error_type: type
    message: str


class Alias(NamedTuple):
    """An input and an output that share `buffer` in the NeonLite interpreter. The baselines keep separate buffers."""

    input_name: str
    output_name: str
    buffer: np.ndarray


def generate_inputs(signature, batch_size, feed):
    """Return the value of each input of `signature`, by name."""
    random = np.random.default_rng(feed.seed)
    high = 0 if feed.is_negative else MAX_INPUT_VALUE + 1
    inputs = {
        name: random.integers(-MAX_INPUT_VALUE, high, (value.rows.get_count(batch_size), COLUMN_COUNT)).astype(F32)
        for name, value in signature.inputs.items()
    }
    inputs["row_index"] = np.array([feed.row_index], I32)
    inputs["count"] = np.array(feed.count, I32)
    inputs["condition"] = np.array(feed.condition)
    return inputs


def allocate_import_buffer():
    """Return a buffer for any input, with the padding that XNNPACK may read past a tensor's end."""
    return np.zeros((LARGE_ROW_COUNT + 1) * COLUMN_COUNT, F32)


def capture_result(function, *arguments):
    try:
        return function(*arguments)
    except (RuntimeError, ValueError) as error:
        return Failure(type(error), str(error))


def read_shape(interpreter, index):
    return interpreter.get_tensor(index).shape


def find_static_outputs(model, signature):
    """Return the outputs that the host allocates before the first invoke, by name.

    It stops at the first dynamic tensor. A later output has only the shape and memory that an earlier invoke has left.
    """
    interpreter = create_host_builtin_interpreter(model.content)
    interpreter.allocate_tensors()
    return {
        name: value
        for name, value in signature.outputs.items()
        if not value.rows.dynamic_id and not isinstance(capture_result(read_shape, interpreter, value.index), Failure)
    }


def has_empty_array(result):
    arrays = result.values() if isinstance(result, dict) else [result]
    return any(isinstance(array, np.ndarray) and array.size == 0 for array in arrays)


def is_same_result(actual, expected, name=""):
    """Compare `Failure`s, arrays, dictionaries of arrays by output name, and plain values."""
    if isinstance(expected, Failure) and expected.error_type is ValueError and has_empty_array(actual):
        return True  # The host cannot return an empty tensor that has a data pointer.
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, Failure):
        return actual.error_type is expected.error_type
    if isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(is_same_result(actual[k], expected[k], k) for k in expected)
    if not isinstance(expected, np.ndarray):
        return actual == expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return np.allclose(actual, expected, rtol=0, atol=LSTM_TOLERANCE if name.startswith("lstm") else 0)


class Session:
    """`model` is a `ModelGenerator`. `statistics` is a `Counter` of the compared calls, by kind.

    A subclass's `load` sets `interpreter`, which uses NeonLite, and the two `baselines`.
    """

    def __init__(self, model, statistics):
        self.model, self.statistics = model, statistics
        self.is_compiler_enabled = True
        """If false, a partition that has no program for its shapes runs on the host's kernels."""
        self.load()

    def compare_call(self, kind, function):
        """Call `function` with each interpreter. Return the expected result, or None after a reload."""
        expected, builtin_result = (capture_result(function, baseline) for baseline in self.baselines)
        if not is_same_result(builtin_result, expected):
            self.statistics[f"{kind}: unspecified"] += 1
            self.load()
            return None
        with contextlib.nullcontext() if self.is_compiler_enabled else disable_compilation():
            actual = capture_result(function, self.interpreter)
        assert is_same_result(actual, expected), f"{kind}:\nactual {actual}\nexpected {expected}"
        self.statistics[f"{kind}: error" if isinstance(expected, Failure) else kind] += 1
        return expected

    def check_claimed_nodes(self, report):
        assert any(node.partition is not None for node in report.nodes), report
        if self.model.is_fully_supported:
            declined_nodes = [node for node in report.nodes if node.partition is None]
            assert all(HOST_NODE_REASON in node.reason for node in declined_nodes), report


class InterpreterSession(Session):
    """`settings` has keyword arguments for the NeonLite interpreter and the default one."""

    def __init__(self, model, statistics, settings):
        self.delegate = neonlite.Delegate()
        self.settings = settings
        self.load_count = 0
        self.primary = next(iter(model.signatures.values()))
        self.static_outputs = find_static_outputs(model, self.primary)
        self.input_indices = {name: value.index for name, value in self.primary.inputs.items()}
        self.input_indices.update(self.primary.controls._asdict())
        super().__init__(model, statistics)

    def load(self):
        # `set_tensor` on a constant writes to the model's bytes, so each interpreter needs its own copy.
        contents = [bytes(bytearray(self.model.content)) for _ in range(3)]
        self.interpreter = create_delegated_interpreter(contents[0], self.delegate, **self.settings)
        self.baselines = [
            create_default_interpreter(contents[1], **self.settings),
            create_host_builtin_interpreter(contents[2]),
        ]
        if HOST == "tflite_runtime" and self.model.has_variables:  # With XNNPACK it crashes at a later resize.
            self.baselines[0] = create_host_builtin_interpreter(contents[1])
        is_xnnpack_first = "experimental_default_delegate_latest_features" in self.settings
        self.is_delegation_checked = self.is_compiler_enabled and not is_xnnpack_first
        """False if XNNPACK has claimed nodes first, and after a forced fallback or a change to a constant."""
        if self.is_delegation_checked:
            self.check_claimed_nodes(self.delegate.report())
        self.load_count, self.alias = self.load_count + 1, None
        self.invalidate_tensors(self.model.file_batch_size)
        if HOST == "tflite_runtime" and "LSTM" in self.model.features:
            self.allocate()  # A runner does not apply XNNPACK, and applying it later would reset the LSTM's state.

    def invalidate_tensors(self, batch_size):
        self.batch_size = batch_size
        self.is_allocated = False
        self.has_outputs = False
        self.defined_inputs = set()
        """The names of the primary subgraph's inputs that have the same value in all three interpreters."""

    def resize(self, batch_size, column_count=COLUMN_COUNT):
        for interpreter in (self.interpreter, *self.baselines):
            interpreter.resize_tensor_input(self.input_indices["batch"], (batch_size, column_count))
        self.invalidate_tensors(batch_size)

    def allocate(self):
        if self.compare_call("allocate", lambda interpreter: interpreter.allocate_tensors() or "done") == "done":
            self.is_allocated = True
            self.check_static_outputs()

    def allocate_if_needed(self):
        """Return whether the tensors are allocated afterwards."""
        if not self.is_allocated:
            self.allocate()
        return self.is_allocated

    def allocate_invalid_shape(self):
        """Programs probe shapes, so the next `allocate` must work whether or not this one fails."""
        self.release_alias()
        self.resize(self.batch_size, COLUMN_COUNT + 1)
        for interpreter in (self.interpreter, *self.baselines):
            capture_result(interpreter.allocate_tensors)
        self.resize(self.batch_size)

    def check_static_outputs(self):
        """An output whose shape does not depend on data has its shape and memory, if it does in both baselines."""
        for name, value in self.static_outputs.items():
            expected = (value.rows.get_count(self.batch_size), COLUMN_COUNT)
            if all(capture_result(read_shape, baseline, value.index) == expected for baseline in self.baselines):
                actual = capture_result(read_shape, self.interpreter, value.index)
                assert actual == expected, f"the shape of {name} after allocate_tensors: {actual}, expected {expected}"

    def check_ran_compiled(self, signature):
        """After a successful run of `signature`, none of its supported nodes may be on the host's kernels."""
        if self.model.is_fully_supported and self.is_delegation_checked:
            report = self.delegate.report()
            for node in report.nodes:
                if node.subgraph == signature.subgraph_index and node.partition is not None:
                    # A lookup in an empty table cannot be compiled, even in a branch that is not taken.
                    assert node.delegated or HOST_NODE_REASON in node.reason or "is empty" in node.reason, report

    def set_input(self, name, values):
        for baseline in self.baselines:
            baseline.set_tensor(self.input_indices[name], values)
        if self.alias and name == self.alias.input_name:
            self.alias.buffer[: values.size] = values.ravel()
            self.has_outputs = False
        else:
            self.interpreter.set_tensor(self.input_indices[name], values)
        self.defined_inputs.add(name)

    def set_tensor(self, index, values):
        self.compare_call("set tensor", lambda interpreter: interpreter.set_tensor(index, values))

    def read_outputs(self, interpreter):
        """Return the primary subgraph's outputs and state tensors, by name."""
        indices = {name: value.index for name, value in self.primary.outputs.items()}
        indices.update((f"lstm state {index}", index) for index in self.model.state_tensors)
        return {name: capture_result(interpreter.get_tensor, index) for name, index in indices.items()}

    def invoke(self, feed, changed_names):
        """Set the inputs in `changed_names` and those without a value, invoke, and compare every output."""
        if not self.allocate_if_needed():
            return
        for name, values in generate_inputs(self.primary, self.batch_size, feed).items():
            if name in changed_names or name not in self.defined_inputs:
                self.set_input(name, values)

        def invoke_and_read(interpreter):
            interpreter.invoke()
            return self.read_outputs(interpreter)

        outputs = self.compare_call("invoke", invoke_and_read)
        self.has_outputs = isinstance(outputs, dict)
        if self.has_outputs:
            self.check_ran_compiled(self.primary)
        if self.alias:
            self.check_aliased_buffer(outputs)

    def call_signature(self, key, batch_size, feed, aliased_pair=None):
        """`aliased_pair` names an input and an output that share a buffer in NeonLite's runner."""
        signature = self.model.signatures[key]
        inputs = generate_inputs(signature, batch_size, feed)
        if signature is self.primary:  # A runner does not use its interpreter's imports.
            self.release_alias()
            self.invalidate_tensors(batch_size)

        def call_runner(interpreter):
            runner = interpreter.get_signature_runner(key)
            buffer = allocate_import_buffer()
            with contextlib.ExitStack() as imports:
                if aliased_pair and interpreter is self.interpreter:
                    for name in aliased_pair:
                        imports.enter_context(neonlite.import_memory(runner, name, buffer))
                return runner(**inputs)

        if isinstance(self.compare_call("call signature", call_runner), dict):
            self.check_ran_compiled(signature)

    def create_alias(self, input_name, output_name):
        self.alias = Alias(input_name, output_name, allocate_import_buffer())
        self.has_outputs = False
        self.import_aliased_tensors(self.alias.buffer)

    def release_alias(self):
        if self.alias:
            self.import_aliased_tensors(None)
            self.alias, self.has_outputs = None, False

    def import_aliased_tensors(self, buffer):
        for index in (self.input_indices[self.alias.input_name], self.primary.outputs[self.alias.output_name].index):
            neonlite.import_memory(self.interpreter, index, buffer)
        self.defined_inputs.discard(self.alias.input_name)

    def check_aliased_buffer(self, outputs):
        """The output has replaced the input in the shared buffer, so the baselines get it as their next input."""
        input_name, output_name, buffer = self.alias
        self.defined_inputs.remove(input_name)
        if self.has_outputs and isinstance(expected := outputs[output_name], np.ndarray):
            np.testing.assert_array_equal(buffer[: expected.size], expected.ravel(), "the shared buffer")
            if np.abs(expected).max(initial=0) <= MAX_FEEDBACK_VALUE:
                for baseline in self.baselines:
                    baseline.set_tensor(self.input_indices[input_name], expected)
                self.defined_inputs.add(input_name)


class CompiledModelSession(Session):
    """LiteRT's `CompiledModel` gives the caller's buffers to the delegate. The model's outputs must be static."""

    def load(self):
        environment = neonlite.environment()
        with contextlib.nullcontext() if self.is_compiler_enabled else disable_compilation():
            self.interpreter = CompiledModel.from_buffer(self.model.content, environment=environment)
        self.check_claimed_nodes(environment.report())
        self.baselines = [
            CompiledModel.from_buffer(self.model.content),
            create_host_builtin_interpreter(self.model.content),
        ]

    def call_signature(self, key, feed, aliased_pair):
        """`aliased_pair` is None, or names an input and an output that share a buffer in NeonLite's model."""
        signature = self.model.signatures[key]
        batch_size = self.model.file_batch_size
        inputs = generate_inputs(signature, batch_size, feed)

        def run_model(model):
            if not isinstance(model, CompiledModel):
                return model.get_signature_runner(key)(**inputs)
            input_buffers = {name: model.create_input_buffer_by_name(key, name) for name in inputs}
            output_buffers = {name: model.create_output_buffer_by_name(key, name) for name in signature.outputs}
            for name, values in inputs.items():
                input_buffers[name].write(values)
            if aliased_pair and model is self.interpreter:
                input_name, output_name = aliased_pair
                output_buffers[output_name] = input_buffers[input_name]
            model.run_by_name(key, input_buffers, output_buffers)
            outputs = {}
            for name, value in signature.outputs.items():
                element_count = value.rows.get_count(batch_size) * COLUMN_COUNT
                outputs[name] = output_buffers[name].read(element_count, F32).reshape(-1, COLUMN_COUNT)
            return outputs

        self.compare_call("invoke", run_model)
