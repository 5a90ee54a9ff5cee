"""Runs exported libraries inside the emulator, on request from emulation.py. It needs numpy but not NeonLite."""

import importlib.util
import pickle
import sys

import numpy as np

from support.c_interface import LibraryError, LibraryInstance


def serialize_arrays(arrays):
    """Convert `arrays` to plain values, since the two sides' numpy versions cannot read each other's pickles."""
    return [(array.dtype.str, array.shape, array.tobytes()) for array in arrays]


def deserialize_arrays(serialized):
    return [np.frombuffer(data, dtype).reshape(shape).copy() for dtype, shape, data in serialized]


def run_with_tflite_runtime(library_path, model_path, inputs):
    """Return the non-empty outputs with the library as a delegate, or None if tflite-runtime cannot load the model."""
    from tflite_runtime.interpreter import Interpreter, load_delegate

    try:
        Interpreter(model_path)
    except (ValueError, RuntimeError):  # It lacks many later operators and types.
        return None
    delegate = load_delegate(library_path, {"disable-tflite-runtime-fallback": "true"})
    interpreter = Interpreter(model_path, experimental_delegates=[delegate])
    details = interpreter.get_input_details()
    for detail, values in zip(details, inputs):
        if tuple(detail["shape"]) != values.shape:
            interpreter.resize_tensor_input(detail["index"], values.shape)
    interpreter.allocate_tensors()
    for detail, values in zip(details, inputs):
        interpreter.set_tensor(detail["index"], values)
    interpreter.invoke()
    details = interpreter.get_output_details()
    return [interpreter.get_tensor(detail["index"]) for detail in details if 0 not in detail["shape"]]


class LibraryServer:
    """Holds one instance of each library, so that a model's state persists between requests."""

    def __init__(self):
        self._instances = {}
        self._has_tflite_runtime = importlib.util.find_spec("tflite_runtime") is not None

    def run_model(self, library_path, model_path, serialized_inputs):
        """Run the library through its C interface. Compare its first run with tflite-runtime's, if installed."""
        inputs = deserialize_arrays(serialized_inputs)
        is_first_run = library_path not in self._instances
        if is_first_run:
            self._instances[library_path] = LibraryInstance(library_path)
        outputs = self._instances[library_path].run(inputs, threads=2)
        if is_first_run and self._has_tflite_runtime:
            delegate_outputs = run_with_tflite_runtime(library_path, model_path, inputs)
            if delegate_outputs is not None:
                expected = serialize_arrays(output for output in outputs if output.size)
                assert serialize_arrays(delegate_outputs) == expected
        return serialize_arrays(outputs)

    def reset_variables(self, library_path):
        self._instances[library_path].call("reset")

    def serve(self):
        """Read pickled `(method name, *arguments)` from stdin, and write each result or exception to stdout."""
        while sys.stdin.buffer.peek():
            method_name, *arguments = pickle.load(sys.stdin.buffer)
            try:
                result = getattr(self, method_name)(*arguments)
            except LibraryError as error:
                result = RuntimeError(error.args[1])
            except Exception as error:
                result = AssertionError(repr(error))
            pickle.dump(result, sys.stdout.buffer)
            sys.stdout.flush()


if __name__ == "__main__":
    LibraryServer().serve()
