"""A script that loads a model, runs it once, and prints the seconds and the memory that this took.

It is run as source text and not imported, so that the stock interpreter's figures include nothing of NeonLite.
"""

import json
import re
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def main(path: str, threads: int, signature: str | None, inputs_path: str, options: dict[str, object] | None) -> None:
    """Run the model `path` on the arrays in `inputs_path`. If `options` is None, NeonLite is not imported."""
    feeds = list(np.load(inputs_path).values())
    start_time = time.perf_counter()
    delegates = [] if options is None else [import_module("neonlite").Delegate(options)]
    interpreter = Interpreter(path, experimental_delegates=delegates, num_threads=threads)
    if signature is None:
        indices = [details["index"] for details in interpreter.get_input_details()]
        for index, values in zip(indices, feeds):
            interpreter.resize_tensor_input(index, values.shape)
        interpreter.allocate_tensors()
        for index, values in zip(indices, feeds):
            interpreter.set_tensor(index, values)
        interpreter.invoke()
    else:
        runner = interpreter.get_signature_runner(signature)
        runner(**dict(zip(runner.get_input_details(), feeds)))
    seconds = time.perf_counter() - start_time
    [peak_kb] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps([seconds, int(peak_kb) * 1024 / 1e6]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
