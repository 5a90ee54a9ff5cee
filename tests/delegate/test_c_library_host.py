"""TensorFlow Lite's C library as the host. Home Assistant's wake-word packages include a build of it."""

import ctypes
import json
import sys
from importlib.util import find_spec
from pathlib import Path

import neonlite
import numpy as np
import pytest
from neonlite.graph.tensor import F32, I8
from support.commands import EXEC, run_command
from support.control_flow import add_row_sum, build_accumulator, build_keras_rnn
from support.harness import assert_close, create_reference_interpreter, generate_random_inputs, host, run_inference
from support.libraries import STRICT
from support.models import build_small_network

pytestmark = pytest.mark.slow

AUDIO_SOURCE = """
import json, numpy as np
time = np.arange(48000) / 16000
noise = np.random.default_rng(0).normal(0, 500, len(time))  # The logarithm of a silent band is only rounding error.
audio = (8000 * np.sin(2000 * time * (1 + np.sin(9 * time))) + noise).astype(np.int16).tobytes()
chunks = [audio[start : start + 320] for start in range(0, len(audio), 320)]
"""
OPEN_WAKE_WORD_SOURCE = """
from pyopen_wakeword import Model, OpenWakeWord, OpenWakeWordFeatures
extractor = OpenWakeWordFeatures.from_builtin()
detector = OpenWakeWord.from_builtin(Model.HEY_JARVIS)
embeddings = [embedding for chunk in chunks for embedding in extractor.process_streaming(chunk)]
scores = [float(score) for embedding in embeddings for score in detector.process_streaming(embedding)]
print(json.dumps([np.ravel(embeddings).tolist(), scores]))
"""
MICRO_WAKE_WORD_SOURCE = """
from pymicro_wakeword import MicroWakeWord, MicroWakeWordFeatures, Model
extractor = MicroWakeWordFeatures()
detector = MicroWakeWord.from_builtin(Model.OKAY_NABU)
frames = (frame for chunk in chunks for frame in extractor.process_streaming(chunk))
print(json.dumps([[float(detector.process_streaming_prob(frame) or 0) for frame in frames]]))
"""


@pytest.mark.parametrize(
    ("source", "model_count", "tolerance"),
    [(OPEN_WAKE_WORD_SOURCE, 3, 2e-3), (MICRO_WAKE_WORD_SOURCE, 1, 1 / 255)],
    ids=["open", "micro"],
)
def test_exec_attaches_to_a_host_that_is_loaded_with_ctypes(source, model_count, tolerance):
    command = [sys.executable, "-c", AUDIO_SOURCE + source]
    baseline = run_command(*command)
    attached = run_command(*EXEC, "--json", "--", *command)
    assert baseline.returncode == attached.returncode == 0, attached.stderr
    for actual, expected in zip(json.loads(attached.stdout), json.loads(baseline.stdout), strict=True):
        assert len(expected) > 10
        np.testing.assert_allclose(actual, expected, atol=tolerance)
    reports = [json.loads(line) for line in attached.stderr.splitlines() if line.startswith("{")]
    assert len(reports) == model_count and "host's kernels" not in attached.stderr
    assert all(node["delegated"] and not node["partition"] for report in reports for node in report["nodes"])


class TfLiteCApi:
    """Exposes each function `TfLiteName` of the C library as the attribute `Name`."""

    def __init__(self):
        directory = Path(find_spec("pyopen_wakeword").origin).with_name("lib")
        self._library = ctypes.CDLL(str(directory / "libtensorflowlite_c.so"))

    def __getattr__(self, name):
        function = self._library[f"TfLite{name}"]
        returns_status = name.endswith(("Tensors", "Invoke", "Buffer", "ResizeInputTensor"))
        function.restype = ctypes.c_int if returns_status else ctypes.c_void_p

        def call_function(*arguments):
            return function(*(ctypes.c_void_p(value) if isinstance(value, int) else value for value in arguments))

        return call_function


@pytest.mark.parametrize(
    "build_net",
    [build_small_network, lambda: build_small_network(I8), build_keras_rnn, lambda: build_accumulator(add_row_sum)],
)
@pytest.mark.parametrize("is_exported", [False, True], ids=["package", "exported"])
def test_delegate_in_the_interpreter_options_supports_resizes(build_net, is_exported, export):
    model = build_net().to_bytes()
    api = TfLiteCApi()
    reference_interpreter = create_reference_interpreter(model)
    original_input, *other_inputs = generate_random_inputs(reference_interpreter)
    if original_input.ndim > 1:
        larger_input = np.concatenate([original_input, original_input[::-1]])
    else:
        larger_input = np.stack([original_input] * 2)
    if is_exported:
        library_path = export(model, "--shape", ",".join(map(str, larger_input.shape)))
        delegate = host.load_delegate(str(library_path), STRICT)
    else:
        delegate = neonlite.Delegate()
    options = api.InterpreterOptionsCreate()
    api.InterpreterOptionsAddDelegate(options, delegate._get_native_delegate_pointer())
    interpreter = api.InterpreterCreate(api.ModelCreate(model, len(model)), options)
    for first_input in (original_input, larger_input, original_input):
        inputs = [first_input, *other_inputs]
        dimensions = np.int32(first_input.shape).tobytes()
        assert api.InterpreterResizeInputTensor(interpreter, 0, dimensions, first_input.ndim) == 0
        assert api.InterpreterAllocateTensors(interpreter) == 0
        for position, values in enumerate(inputs):
            input_tensor = api.InterpreterGetInputTensor(interpreter, position)
            assert api.TensorCopyFromBuffer(input_tensor, values.tobytes(), values.nbytes) == 0
        assert api.InterpreterInvoke(interpreter) == 0
        expected = run_inference(reference_interpreter, inputs)[0]
        actual = np.empty_like(expected)
        output_tensor = api.InterpreterGetOutputTensor(interpreter, 0)
        assert api.TensorCopyToBuffer(output_tensor, actual.ctypes.data, actual.nbytes) == 0
        assert_close([actual], [expected], steps=1 if actual.dtype == F32 else 3, depth=100, unbiased=False)
        if not is_exported:
            assert all(node.delegated for node in delegate.report().nodes)
    api.InterpreterDelete(interpreter)
