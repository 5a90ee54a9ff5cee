"""`neonlite compile`: fills a cache directory ahead of time, for this CPU or another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from ...converter.litertlm_file import MAIN_MODEL_NAME
from ...delegate.execution.partition import PARTITIONS, Partition
from ...delegate.execution.plans import CompiledPlan
from ...delegate.options import parse_options
from ...runtime.progress import enable_progress
from ..command import INPUT_FILE, OptionValues, add_input_flags, create_command, print_error, print_json
from ..engine_session import max_num_tokens_flag, open_warm_engine
from ..inputs import generate_random_inputs
from ..litertlm_bundles import get_model_role, is_engine_bundle, is_whole_bundle, list_model_paths
from ..model import Model, get_local_options
from ..precompile import precompile

_TEXT_ROLES = (MAIN_MODEL_NAME, "embedder", "per_layer_embedder")
"""The models of a bundle that every engine loads."""


@create_command("compile")
@click.argument("path", metavar="MODEL", type=INPUT_FILE)
@max_num_tokens_flag
@add_input_flags
def compile_(
    path: Path,
    max_num_tokens: int | None,
    signature: str | None,
    shapes: Sequence[str],
    as_json: bool,
    options: OptionValues,
) -> int:
    """Compile or cross-compile a model into --cache-dir. Pass the options that it will be loaded with."""
    parsed_options = parse_options(options, allow_cross_compile=True)
    settings = parsed_options.settings
    directory = settings.cache_directory
    if not directory:
        raise ValueError("there is no cache directory; pass --cache-dir")
    programs = []
    is_complete = True
    for loaded_partitions in _iter_loaded_models(path, signature, shapes, max_num_tokens, options):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        # The programs of a partition that has adopted a host node belong to its nested partitions.
        all_partitions = [*loaded_partitions, *PARTITIONS.nested.values()]
        partitions = [partition for partition in all_partitions if not partition.spec.host_nodes]
        with enable_progress():
            programs += precompile(partitions, settings, parsed_options.follows_model_precision)
        is_complete &= all(isinstance(plan, CompiledPlan) for partition in partitions for plan in partition.plans)
    if not all(program.cache_files for program in programs):
        raise ValueError(f"{directory} cannot be written to, or is full")
    if not is_complete:
        print_error("a part of the model has no code for these shapes, and will run on the host's kernels")
    files = sorted({file for program in programs for file in program.cache_files})
    size_bytes = sum(Path(file).stat().st_size for file in files)
    target_name = settings.target.name
    if as_json:
        print_json({"target": target_name, "files": files, "bytes": size_bytes, "is_complete": is_complete})
    else:
        click.echo(f"Compiled for {target_name}: {len(files)} files, {size_bytes / 1e6:.1f} MB, in {directory}")
    return 0


def _iter_loaded_models(
    path: Path, signature: str | None, shapes: Sequence[str], max_num_tokens: int | None, options: OptionValues
) -> Iterator[list[Partition]]:
    """Load and run each model in `path`, since some shapes are known only after a run, and yield its partitions.

    A bundle's text models are loaded by LiteRT-LM itself, which sets the length of their KV caches.
    """
    model_paths = list_model_paths(path)
    if is_whole_bundle(path):
        if signature or shapes or options.get("tuning"):
            raise ValueError(f"--signature, --shape and --tuning need one model of {path}, such as {model_paths[0]}")
        if is_engine_bundle(path):
            with open_warm_engine(path, get_local_options(None, options), max_num_tokens) as partitions:
                yield partitions
            model_paths = [model_path for model_path in model_paths if get_model_role(model_path) not in _TEXT_ROLES]
    elif max_num_tokens:
        raise ValueError(f"--max-num-tokens applies only to a whole .litertlm bundle, and not to {path}")
    for model_path in model_paths:
        model = Model(model_path, signature, shapes)
        session = model.create_delegated_session(get_local_options(model, options))
        session(generate_random_inputs(model))
        yield session.partitions
