"""`neonlite info`: shows the CPU, the paths and the package versions."""

from __future__ import annotations

import platform
from importlib import metadata

import click

from ...delegate.plugin import accelerator_folder, library_path
from ...kernels.targets import cpu, describe_unsupported_platform, list_available_targets
from ...runtime.cache.disk_cache import get_default_cache_directory
from ...runtime.process.resource_limits import count_usable_cores
from ..command import EXIT_BAD_INPUT, json_flag, print_error, print_json

_PACKAGES = ("neonlite", "ai-edge-litert", "tflite-runtime", "tensorflow", "tensorflow-cpu", "numpy", "llvmlite")


@click.command()
@json_flag
def info(as_json: bool) -> None:
    """Show this CPU, its targets, the cache directory and the plugin library's path."""
    targets = list_available_targets()
    if not targets:
        print_error(describe_unsupported_platform())
        raise SystemExit(EXIT_BAD_INPUT)
    properties = {
        "cpu": cpu.detect_core().name,
        "cores": count_usable_cores(),
        "cache_kb": cpu.detect_core().cache_bytes // 1024,
        "target": targets[0].name,
        "targets": [target.name for target in targets],
        "cache_dir": str(get_default_cache_directory() or ""),
        "library_path": library_path(),
        "accelerator_dir": accelerator_folder(),
        "python": platform.python_version(),
        **{name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)},
    }
    if as_json:
        print_json(properties)
    else:
        for key, value in properties.items():
            click.echo(f"{key.replace('_', ' '):16}{', '.join(value) if isinstance(value, list) else value}")
