"""Compares a model's outputs on NeonLite with those of the host's reference kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..delegate.options import parse_options
from ..graph.tensor import Array
from .command import OptionValues, track_progress
from .model import Feeds, Model, Session

LOW_PRECISION_TOLERANCE = 0.02
"""The allowed error relative to an output's standard deviation, for a model that rounds to 8 or 16 bits."""
FLOAT32_TOLERANCE = 1e-4
"""The allowed error relative to an output's root mean square, for any other model."""


@dataclass(frozen=True)
class OutputError:
    """The RMS errors of one output against the reference kernels, in stored units. The field names are JSON keys."""

    output: str
    neonlite: float
    stock: float
    allowed: float

    @property
    def is_right(self) -> bool:
        return self.neonlite <= self.allowed


class AccuracyChecker:
    """Holds the outputs of the host's reference kernels and of the stock interpreter for `samples`."""

    def __init__(self, model: Model, samples: Sequence[Feeds], options: OptionValues) -> None:
        self._samples = samples
        self._decoder_step = model.decoder_step
        has_narrow_types = model.is_quantized or model.has_float16_tensors
        self._is_low_precision = parse_options(options).settings.has_reduced_precision or has_narrow_types
        self._stock_outputs = self._collect_outputs(model.stock_model.create_stock_session(), "stock kernels")
        self.has_reference = True
        try:
            self._reference_outputs = self._collect_outputs(model.create_reference_session(), "reference kernels")
        except (RuntimeError, ValueError):  # Some operators have no reference kernel.
            self._reference_outputs = self._stock_outputs
            self.has_reference = False

    def measure_errors(self, session: Session) -> list[OutputError]:
        """Run `session` on the samples, and return the error of each numeric output."""
        is_low_precision = self._is_low_precision or session.uses_float16
        return [
            self._measure_error(name, values, is_low_precision, bool(session.outputs[name]["quantization"][0]))
            for name, values in self._collect_outputs(session, "NeonLite").items()
        ]

    def _measure_error(self, name: str, values: Array, is_low_precision: bool, is_quantized: bool) -> OutputError:
        """Return the error of output `name`. Twice the stock interpreter's error, or rounding noise, is allowed."""
        reference = self._reference_outputs[name]
        spread, magnitude = compute_spread_and_magnitude(reference)
        if is_low_precision:
            allowed_error = max(LOW_PRECISION_TOLERANCE * spread, 1.0 if is_quantized else 0.0)
        else:
            allowed_error = FLOAT32_TOLERANCE * magnitude
        stock_error = compute_rms_error(self._stock_outputs[name], reference)
        if math.isfinite(stock_error):
            allowed_error = max(2 * stock_error, allowed_error)
        return OutputError(name, compute_rms_error(values, reference), stock_error, allowed_error)

    def _run_sample(self, session: Session, feeds: Feeds) -> dict[str, Array]:
        outputs = session(feeds)
        if not self._decoder_step:
            return outputs
        # A cache is copied, since it is a view of a buffer that the next run overwrites.
        return {name: self._decoder_step.trim_output(name, values).copy() for name, values in outputs.items()}

    def _collect_outputs(self, session: Session, description: str) -> dict[str, Array]:
        """Return each numeric output of `session`, flattened and concatenated over the samples."""
        runs = [self._run_sample(session, feeds) for feeds in track_progress(self._samples, description)]
        names = [name for name, values in runs[0].items() if values.dtype.kind in "fciub"]
        return {name: np.concatenate([outputs[name].ravel() for outputs in runs]).astype(complex) for name in names}


def compute_relative_error(outputs: Sequence[Feeds], exact_outputs: Sequence[Feeds]) -> float:
    """Return the largest RMS error of any output on any sample, relative to that output's standard deviation."""
    errors = (
        _compute_output_error(sample[name], reference)
        for sample, exact_sample in zip(outputs, exact_outputs)
        for name, reference in exact_sample.items()
    )
    return max(errors, default=0)


def _compute_output_error(values: Array, reference: Array) -> float:
    if reference.dtype.kind not in "fciub":
        return 0 if np.array_equal(values, reference) else math.inf
    reference = reference.astype(complex).ravel()
    rms_error = compute_rms_error(values.astype(complex).ravel(), reference)
    if not rms_error:
        return 0.0
    spread, magnitude = compute_spread_and_magnitude(reference)
    return rms_error / (spread or magnitude) if magnitude else math.inf


def compute_spread_and_magnitude(values: Array) -> tuple[float, float]:
    """Return the standard deviation and the root mean square of the finite `values`."""
    finite_values = values[np.isfinite(values)]
    mean = finite_values.sum() / max(finite_values.size, 1)
    spread = compute_rms_error(finite_values, np.full_like(finite_values, mean))
    magnitude = compute_rms_error(finite_values, np.zeros_like(finite_values))
    return spread, magnitude


def compute_rms_error(values: Array, reference: Array) -> float:
    """Return the RMS of `values - reference`, or infinity if their shapes or their non-finite elements differ."""
    is_finite = np.isfinite(reference)
    if values.shape != reference.shape or not np.array_equal(values[~is_finite], reference[~is_finite], equal_nan=True):
        return math.inf
    differences: Array = values[is_finite] - reference[is_finite]
    magnitudes: Array = np.abs(differences)
    mean_square = np.square(magnitudes).sum() / max(int(is_finite.sum()), 1)
    return math.sqrt(mean_square) if np.isfinite(mean_square) else math.inf
