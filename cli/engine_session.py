"""Loads a bundle in LiteRT-LM, for the commands that need the shapes or the buffers that its engine uses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import click

from ..delegate.execution.partition import Partition, get_live_partitions
from ..delegate.litert_lm.attachment import attach_litert_lm
from ..runtime.progress import enable_progress
from .command import OptionValues
from .engine_bench_script import time_generation

max_num_tokens_flag = click.option(
    "--max-num-tokens", type=click.IntRange(1), help="For a .litertlm bundle, that parameter of its engine."
)


def require_litert_lm(path: Path) -> None:
    """Raise `ValueError` unless LiteRT-LM is installed, and can load the bundle `path`."""
    if path.suffix != ".litertlm":
        raise ValueError(f"LiteRT-LM loads a bundle only if its name ends with .litertlm, got {path}")
    if not find_spec("litert_lm"):
        raise ValueError(f"{path} is run in LiteRT-LM, which is not installed; install the package litert-lm-api")


@contextmanager
def open_warm_engine(path: Path, options: OptionValues, max_num_tokens: int | None) -> Iterator[list[Partition]]:
    """Load the bundle `path` on NeonLite, generate a few tokens, and yield the partitions of the open engine."""
    require_litert_lm(path)
    litert_lm = import_module("litert_lm")
    other_partitions = get_live_partitions()
    with attach_litert_lm(options), enable_progress():
        try:
            engine = litert_lm.Engine(str(path), max_num_tokens=max_num_tokens, enable_benchmark=True)
        except RuntimeError as error:
            raise ValueError(f"{path} is damaged, or LiteRT-LM cannot load it on a CPU: {error}") from None
        with engine:
            time_generation(engine, prompt_length=4, max_tokens=2)
            partitions = [partition for partition in get_live_partitions() if partition not in other_partitions]
            if not partitions:
                raise ValueError(f"NeonLite runs no node of {path} in this LiteRT-LM")
            yield partitions
