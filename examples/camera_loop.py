"""Classifies frames where the camera leaves them, with no copy in or out.

    uv run examples/camera_loop.py MODEL.tflite

The model takes uint8 pixels. `capture_frames` stands in for a camera that fills a few buffers in turn.
"""

import sys
from collections.abc import Iterator

import neonlite
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from host_log import hide_host_notices


def capture_frames(shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    buffers = [np.zeros(shape, np.uint8) for _ in range(2)]
    for index in range(6):
        buffers[index % 2][...] = 255 * np.eye(3)[index % 3]  # Red, green, blue.
        yield buffers[index % 2]


def main(model: str) -> None:
    interpreter = Interpreter(model, experimental_delegates=[neonlite.Delegate()], num_threads=4)
    with hide_host_notices():
        interpreter.allocate_tensors()
    [input_detail] = interpreter.get_input_details()
    output_detail = interpreter.get_output_details()[0]
    scores = np.empty(output_detail["shape"], output_detail["dtype"])
    neonlite.import_memory(interpreter, output_detail["index"], scores)
    for index, frame in enumerate(capture_frames(tuple(input_detail["shape"]))):
        neonlite.import_memory(interpreter, input_detail["index"], frame)  # Swaps an address, and nothing else.
        interpreter.invoke()
        print(f"frame {index}: class {scores.argmax()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
