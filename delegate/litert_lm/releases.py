"""Decides whether NeonLite may attach to the installed release of LiteRT-LM."""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from pathlib import Path

from ...runtime.cache.disk_cache import CacheEntry
from ..host import litert_lm_slot


@cache
def describe_unsupported_release(cache_directory: Path | None) -> str:
    """Return why the installed LiteRT-LM must be left alone, or an empty string.

    A release that CI does not test must pass a self-check in a worker. A success is stored in `cache_directory`.
    """
    version = _get_version()
    if version in litert_lm_slot.TESTED_RELEASES:
        try:
            litert_lm_slot.find_slot()
        except litert_lm_slot.UnknownEngineError as error:
            return f"this build of litert-lm-api {version} is not the tested one: {error}"
        return ""
    from ...compiler.workers.pool import run_in_worker  # A warm start on a tested release does not import it.

    try:
        status = litert_lm_slot.get_library_path().stat()
        marker = CacheEntry(cache_directory, "index", f"litert-lm {version} {status.st_size} {status.st_mtime_ns}")
        if marker.read() is not None:
            return ""
        failure = run_in_worker(_run_self_check, _get_site_directory(), requires_worker=True)
    except Exception as error:
        failure = str(error) or repr(error)
    if failure:
        tested_releases = " and ".join(litert_lm_slot.TESTED_RELEASES)
        return f"litert-lm-api {version} has failed NeonLite's self-check ({failure}); {tested_releases} are tested"
    marker.write(0, list)
    return ""


def _get_version() -> str:
    """Return the version of the distribution that contains `litert_lm`, or "unknown". The package does not have it."""
    # `importlib.metadata` takes long to import, and may find another installation than the one that is loaded.
    versions = [path.stem.partition("-")[2] for path in _get_site_directory().glob("litert_lm_api-*.dist-info")]
    return versions[0] if len(versions) == 1 else "unknown"


def _get_site_directory() -> Path:
    return Path(import_module("litert_lm").__path__[0]).absolute().parent


def _run_self_check(site_directory: Path) -> str:
    """Check the LiteRT-LM in `site_directory`. A worker's search path has another order than the program's."""
    from .self_check import describe_self_check_failure  # Only the worker imports the converter.

    sys.path.insert(0, str(site_directory))
    try:
        if _get_site_directory() != site_directory:
            return f"the worker has imported the package in {_get_site_directory()}"
    finally:
        sys.path.remove(str(site_directory))
    return describe_self_check_failure()
