"""Decides which layers of a partition run in float32, once some values have left the range of float16."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from ...compiler.settings import Settings
from ..abbreviations import abbreviate_name

MAX_RECOMPILATIONS = 3
"""After one more run that is out of range, the whole partition stays in float32."""
MAX_LOGGED_LAYERS = 8

log = logging.getLogger("neonlite")


class RangeGuard:
    """Holds the current `settings` of a partition that was first compiled with `float16_settings`.

    A run that is out of range is repeated by a float32 program, which measures each layer. All the layers that need
    float32 are then known, so one more compilation usually suffices.
    """

    def __init__(self, float16_settings: Settings) -> None:
        self.settings = float16_settings
        self.float32_layers: dict[str, None] = {}
        """An ordered set of the names of the layers that no longer run in float16."""
        self._float16_settings = float16_settings
        self._failure_count = 0
        self._logged_count = 0

    def on_out_of_range(self, failed_layers: Sequence[str], checked_layers: Sequence[str]) -> None:
        """Select float32 settings, after a run in which `failed_layers`, of `checked_layers`, were out of range."""
        self._failure_count += 1
        has_new_layer = any(name not in self.float32_layers for name in failed_layers)
        self.settings = self._float16_settings.without_float16()
        if has_new_layer and self._failure_count <= MAX_RECOMPILATIONS:
            self.float32_layers.update(dict.fromkeys(failed_layers))
            self.settings = replace(self.settings, measured_layers=tuple(dict.fromkeys(checked_layers)))
        else:
            self.float32_layers.update(dict.fromkeys(checked_layers))
            log.warning("values have left the range of float16 again, so the whole partition now runs in float32")

    def on_measured(self, out_of_range_layers: Sequence[str]) -> None:
        """Select float16 settings again, after a float32 run has found `out_of_range_layers`."""
        self.float32_layers.update(dict.fromkeys(out_of_range_layers))
        self.settings = replace(self._float16_settings, float32_layers=tuple(sorted(self.float32_layers)))
        new_layers = list(self.float32_layers)[self._logged_count :]
        self._logged_count = len(self.float32_layers)
        names = ", ".join(repr(abbreviate_name(name)) for name in new_layers[:MAX_LOGGED_LAYERS])
        if len(new_layers) > MAX_LOGGED_LAYERS:
            names += f" and {len(new_layers) - MAX_LOGGED_LAYERS} more"
        log.warning("values have left the range of float16, so these layers now run in float32: %s", names)


RangeGuards = dict[tuple[int, tuple[int, ...]], RangeGuard]
"""The guards of the partitions that have been out of range, by context address and node indices."""
