"""Measures what the option `reduce-fp32-to-fp16` would gain on a model, and its error."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ..delegate.options import parse_options
from .accuracy import compute_relative_error
from .command import OptionValues
from .model import Feeds, Model

ROUND_COUNT = 5
"""The two precisions run in this many alternating bursts."""


@dataclass(frozen=True)
class Float16Gain:
    """The effect of float16 arithmetic, relative to NeonLite in float32. The field names are JSON keys."""

    speed_up: float
    error: float | None
    """The largest RMS error of an output, relative to its standard deviation, or None if that is not finite."""
    float32_layer_count: int
    """The number of layers that left the range of float16. The other figures are with those in float32."""

    def __str__(self) -> str:
        error = "an unbounded error" if self.error is None else f"an error of {self.error:.2%} of the outputs' spread"
        text = f"With --reduce-fp32-to-fp16 it runs {self.speed_up:.2f} times as fast, with {error}."
        if self.float32_layer_count:
            text += f" These inputs are outside float16's range in {self.float32_layer_count} of its layers,"
            text += " which then run in float32."
        return text


def measure_float16_gain(
    model: Model, samples: Sequence[Feeds], options: OptionValues, threads: int = 1, seconds: float = 0.2
) -> Float16Gain | None:
    """Time `model` for `seconds` in each precision, and compare the outputs for `samples`.

    Return None if the target has no float16 arithmetic, if `options` or the model already select a precision, or if
    the model has no float32 convolution or matrix product.
    """
    if not parse_options(options).follows_model_precision:
        return None
    if not any(operation.has_float32_weights for operation in model.operations):
        return None
    options = {**options, "wait-for-compile": True}
    float32_session = model.create_delegated_session(options, threads)
    if float32_session.uses_float16:
        return None
    float16_session = model.create_delegated_session({**options, "reduce-fp32-to-fp16": True}, threads)

    def measure_error() -> float:
        return compute_relative_error([*map(float16_session, samples)], [*map(float32_session, samples)])

    error = measure_error()
    if float16_session.float32_layers:  # An invoke that is out of range returns float32 results, unlike later ones.
        error = max(error, measure_error())
    speed_ups = []
    for _ in range(ROUND_COUNT):
        float32_seconds, float16_seconds = (
            statistics.median(session.time_invokes(samples[0], seconds / ROUND_COUNT, min_count=1))
            for session in (float32_session, float16_session)
        )
        speed_ups.append(float32_seconds / float16_seconds)
    finite_error = error if math.isfinite(error) else None
    return Float16Gain(statistics.median(speed_ups), finite_error, len(float16_session.float32_layers))
