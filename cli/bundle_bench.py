"""The part of `neonlite bench` that compares engines on a .litertlm bundle."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import click

from ..delegate.report import escape_unprintable
from .accuracy import AccuracyChecker
from .command import OptionValues, print_table
from .engine_bench import PROMPT_LENGTHS, EngineStats, EngineVariant, list_measures, measure_engines
from .engine_bench_script import DECODED_TOKENS
from .engine_session import require_litert_lm
from .inputs import generate_random_inputs
from .model import Model

_ROUND_COUNT = 3


@dataclass(frozen=True)
class BundleComparison:
    """The results for one bundle and thread count. The field names are JSON keys."""

    model: str
    threads: int
    is_right: bool
    """Whether the outputs of the signature `decode` are."""
    neonlite: EngineStats
    stock: EngineStats

    def print_report(self) -> None:
        verdict = "right" if self.is_right else "WRONG"
        click.echo(
            f"\n{escape_unprintable(self.model)}, threads {self.threads}: "
            f"{self.neonlite.delegated} of {self.neonlite.nodes} nodes delegated, outputs {verdict}"
        )
        stock_measures = list_measures(self.stock)
        print_table(
            {"in LiteRT-LM": label, "NeonLite": value, "stock": stock, "ratio": stock / value}
            for (label, value), stock in zip(list_measures(self.neonlite).items(), stock_measures.values())
        )


def compare_engines(path: Path, threads: int, options: OptionValues, max_num_tokens: int | None) -> BundleComparison:
    """Time the bundle `path` in a stock engine and on NeonLite, for each prompt length that fits its context."""
    require_litert_lm(path)
    is_right, context_length = _check_decoder(path, {**options, "number-of-threads": threads})
    context_length = max_num_tokens or context_length or max(PROMPT_LENGTHS) * 2
    prompt_lengths = [length for length in PROMPT_LENGTHS if length + DECODED_TOKENS < context_length]
    settings = {"max_num_tokens": max_num_tokens}
    variants = [EngineVariant(options, settings), EngineVariant(None, settings)]
    neonlite, stock = measure_engines(path, threads, variants, prompt_lengths or [1], _ROUND_COUNT)
    return BundleComparison(path.name, threads, is_right, neonlite, stock)


def _check_decoder(path: Path, options: OptionValues) -> tuple[bool, int]:
    """Return whether the bundle's decoder gives the reference outputs, and its context length, or 0 if that varies."""
    model = Model(path)
    checker = AccuracyChecker(model, [generate_random_inputs(model)], options)
    errors = checker.measure_errors(model.create_delegated_session({"cache-dir": "", **options}))
    mask_lengths = model.decoder_step.mask_lengths if model.decoder_step else ()
    return all(error.is_right for error in errors), max((length for length in mask_lengths if length > 1), default=0)
