"""Times MobileNet v2 through each interface, against the stock interpreter. Times include input and output copies.

    uv run benchmarks/interfaces.py

The graph API runs the pretrained example, which has the same layers and adds a softmax.
"""

import runpy
import timeit
from pathlib import Path

import neonlite
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from neonlite.cli.mobilenet import build_mobilenet_v2

IMAGE = np.ones((1, 224, 224, 3), np.float32)


def make_inference_function(model, delegates, is_zero_copy=False):
    """Return a function that runs `model` on `IMAGE`. With `is_zero_copy`, the input and output are imported."""
    interpreter = Interpreter(model_content=model, experimental_delegates=delegates)
    interpreter.allocate_tensors()
    [input_detail] = interpreter.get_input_details()
    [output_detail] = interpreter.get_output_details()
    if is_zero_copy:
        neonlite.import_memory(interpreter, input_detail["index"], IMAGE)
        neonlite.import_memory(interpreter, output_detail["index"], np.empty(output_detail["shape"], np.float32))
        return lambda: interpreter.invoke()

    def invoke_with_copies():
        interpreter.set_tensor(input_detail["index"], IMAGE)
        interpreter.invoke()
        interpreter.get_tensor(output_detail["index"])

    return invoke_with_copies


def main():
    model = build_mobilenet_v2(np.dtype(np.float32))
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "mobilenet_graph.py"))
    network = example["build_mobilenet_v2"](example["download_weights"]()).finalize()
    interfaces = {
        "stock": make_inference_function(model, []),
        "delegate": make_inference_function(model, [neonlite.Delegate()]),
        "imported memory": make_inference_function(model, [neonlite.Delegate()], is_zero_copy=True),
        "graph API": lambda: network(IMAGE),
    }
    rounds = [[min(timeit.repeat(infer, number=1, repeat=8)) for infer in interfaces.values()] for _ in range(15)]
    median_seconds = dict(zip(interfaces, np.median(rounds, axis=0)))
    for name, seconds in median_seconds.items():
        print(f"{name:16} {seconds * 1e3:7.3f} ms {median_seconds['stock'] / seconds:6.2f}x")


if __name__ == "__main__":
    main()
