"""Times the preprocessing of a 1280x720 frame into a model's input, against OpenCV and numpy, on one thread.

uv run benchmarks/frames.py
"""

import functools
import itertools
import statistics
import timeit
from collections.abc import Callable

import cv2
import neonlite
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from neonlite.converter.writer import ModelWriter
from tabulate import tabulate

WIDTH, HEIGHT = 1280, 720
FORMATS = {
    "RGB": ((HEIGHT, WIDTH, 3), None),
    "BGR": ((HEIGHT, WIDTH, 3), cv2.COLOR_BGR2RGB),
    "XRGB8888": ((HEIGHT, WIDTH, 4), cv2.COLOR_BGRA2RGB),
    "YUV420": ((HEIGHT * 3 // 2, WIDTH), cv2.COLOR_YUV2RGB_I420),
    "NV12": ((HEIGHT * 3 // 2, WIDTH), cv2.COLOR_YUV2RGB_NV12),
    "YUYV": ((HEIGHT, WIDTH, 2), cv2.COLOR_YUV2RGB_YUYV),
}
"""The array shape of each pixel format, and OpenCV's code for converting it to RGB."""
YUV_FORMATS = ("YUV420", "NV12", "YUYV")
INPUTS = [(224, "stretch"), (300, "stretch"), (320, "letterbox"), (640, "letterbox")]


def create_interpreter(size: int, dtype: type) -> Interpreter:
    """Return an interpreter whose input is an RGB image of `size` x `size` pixels."""
    writer = ModelWriter()
    quantization = () if dtype == np.float32 else (1 / 255,)
    x = writer.add_input((1, size, size, 3), dtype, *quantization)
    y = writer.add_tensor((1, size, size, 3), dtype, *quantization)
    writer.add_operator("RELU", [x], [y])
    writer.add_outputs(y)
    return Interpreter(model_content=writer.to_bytes(), experimental_delegates=[neonlite.Delegate()])


def make_opencv_preprocessor(
    interpreter: Interpreter, pixel_format: str, size: int, fit: str
) -> Callable[[np.ndarray], None]:
    """Return the baseline for `FrameInput.set`. It reorders RGB channels after the resize, which has fewer pixels."""
    _, conversion_code = FORMATS[pixel_format]
    dtype = interpreter.get_input_details()[0]["dtype"]
    is_yuv = pixel_format in YUV_FORMATS
    height = size * HEIGHT // WIDTH if fit == "letterbox" else size
    margin = (size - height) // 2

    def preprocess(image: np.ndarray) -> None:
        if is_yuv:
            image = cv2.cvtColor(image, conversion_code)
        image = cv2.resize(image, (size, height))
        if not is_yuv and conversion_code is not None:
            image = cv2.cvtColor(image, conversion_code)
        if margin:
            image = cv2.copyMakeBorder(image, margin, margin, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
        if dtype == np.float32:
            image = (image.astype(np.float32) - 127.5) / 127.5
        elif dtype == np.int8:
            image = (image ^ 0x80).view(np.int8)
        interpreter.set_tensor(0, image[None])

    return preprocess


def measure_microseconds(preprocess: Callable[[np.ndarray], object], frame: np.ndarray) -> float:
    return timeit.timeit(functools.partial(preprocess, frame), number=10) / 10 * 1e6


def main() -> None:
    cv2.setNumThreads(1)
    rows = []
    for pixel_format, (size, fit), dtype in itertools.product(FORMATS, INPUTS, (np.uint8, np.int8, np.float32)):
        frame_shape, _ = FORMATS[pixel_format]
        frame = np.random.default_rng(0).integers(0, 256, frame_shape, np.uint8)
        interpreter = create_interpreter(size, dtype)
        preprocessors = (
            make_opencv_preprocessor(interpreter, pixel_format, size, fit),
            neonlite.FrameInput(interpreter, format=pixel_format, fit=fit).set,
        )
        rounds = [[measure_microseconds(preprocess, frame) for preprocess in preprocessors] for _ in range(8)]
        opencv_time, neonlite_time = np.min(rounds, axis=0)
        rows.append(
            [pixel_format, f"{size} {fit}", dtype.__name__, opencv_time, neonlite_time, opencv_time / neonlite_time]
        )
    print(tabulate(rows, ["frame", "input", "type", "OpenCV us", "NeonLite us", "ratio"], floatfmt=".1f"))
    ratios = [row[-1] for row in rows]
    averages = f"median {statistics.median(ratios):.1f}, geometric mean {statistics.geometric_mean(ratios):.1f}"
    print(f"{averages}, worst {min(ratios):.1f}")


if __name__ == "__main__":
    main()
