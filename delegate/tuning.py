"""Tuning files: the results of `neonlite tune` for one model on one target. Files of earlier releases stay readable."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..compiler.settings import Settings, TunedChoices
from ..kernels.targets import Target
from ..runtime.memory import view_bytes
from .host import abi
from .host.identity import get_tensor_table
from .host.subgraph import Subgraph

FORMAT, VERSION = "neonlite-tuning", 1
CHECKED_BYTES = 4096
"""The length of each constant's prefix in a checksum. Training changes it too, and a load need not read the rest."""


@dataclass(frozen=True)
class Tuning:
    """The contents of a tuning file."""

    model: str
    """The name of the model file, which is used only in messages."""
    checksums: tuple[str, ...]
    """The checksum of each of the model's subgraphs."""
    target: str
    threads: int | None = None
    tuned: TunedChoices = TunedChoices()  # noqa: RUF009

    def apply_to(self, settings: Settings) -> Settings:
        """Return `settings` with the tuned choices. Raise `ValueError` if they are for another target."""
        target = format_target(settings.target)
        if self.target != target:
            raise ValueError(f"the tuning is for target {self.target}, not {target}; run `neonlite tune` on that board")
        if self.tuned.float16 and not settings.target.has_half_arithmetic:
            raise ValueError(f"the tuning has float16 layers, and target {target} has no such arithmetic")
        return replace(settings, tuned=self.tuned)

    def describe_subgraph_mismatch(self, subgraph: Subgraph) -> str:
        """Return why the tuning is not for `subgraph`, or an empty string. A known non-main subgraph always matches."""
        return "" if subgraph.index else self.describe_checksum_mismatch(compute_tuning_checksum(subgraph))

    def describe_checksum_mismatch(self, checksum: str) -> str:
        """Return why the tuning is not for the subgraph that has `checksum`, or an empty string."""
        if checksum in self.checksums:
            return ""
        return f"the tuning is for {self.model!r}, and this model has other nodes or weights"

    def write(self, path: Path) -> None:
        fields = {
            "format": FORMAT,
            "version": VERSION,
            "model": self.model,
            "checksums": self.checksums,
            "target": self.target,
            "threads": self.threads,
            "band_scale": self.tuned.band_scale,
            "methods": dict(self.tuned.methods),
            "float16": self.tuned.float16,
            "bfloat16": self.tuned.bfloat16,
        }
        path.write_text(json.dumps(fields, indent=2) + "\n", "utf-8")


def format_target(target: Target) -> str:
    """Return the name by which a tuning file identifies `target`."""
    return f"{target.machine} {target.name}"


def compute_tuning_checksum(subgraph: Subgraph) -> str:
    """Return the checksum of `subgraph`. Tuning files store it, so its definition is fixed for each `VERSION`."""
    tensors = get_tensor_table(subgraph.context)
    checksum = zlib.crc32(" ".join(subgraph.get_operator_names().values()).encode())
    for index in np.flatnonzero((tensors["allocation"] == abi.CONSTANT) & (tensors["data"] != 0)).tolist():
        if size := int(tensors["bytes"][index]):
            prefix = view_bytes(int(tensors["data"][index]), min(size, CHECKED_BYTES))
            checksum = zlib.crc32(f"{index} {size}".encode(), checksum)
            checksum = zlib.crc32(prefix.data, checksum)
    return f"{checksum:08x}"


def read_tuning(path: Path) -> Tuning:
    """Read the tuning file `path`. Raise `ValueError` if it is missing, invalid or of another version."""
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"the tuning {path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not a tuning file: {error}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(f"{path} is not a tuning file")

    def get_field(name: str, *allowed_types: type) -> Any:
        value = fields.get(name)
        if type(value) not in allowed_types:
            raise ValueError(f"{path} is damaged: '{name}' cannot be {json.dumps(value)}")
        return value

    def get_strings(name: str, container_type: type = list) -> tuple[str, ...]:
        container = get_field(name, container_type)
        items = tuple(container.values() if container_type is dict else container)
        if not all(isinstance(item, str) for item in items):
            raise ValueError(f"{path} is damaged: '{name}' must hold only text")
        return items

    version = get_field("version", int)
    if version != VERSION:
        raise ValueError(f"{path} has version {version}, and this NeonLite reads {VERSION}; upgrade it, or tune again")
    threads = get_field("threads", int, type(None))
    band_scale = get_field("band_scale", int, float)
    if threads is not None and threads < 1:
        raise ValueError(f"{path} is damaged: 'threads' is out of range, at {threads}")
    if not 0 < band_scale <= 2**20:
        raise ValueError(f"{path} is damaged: 'band_scale' is out of range, at {band_scale}")
    methods = tuple(zip(get_field("methods", dict), get_strings("methods", dict)))
    tuned = TunedChoices(methods, float(band_scale), get_strings("float16"), get_strings("bfloat16"))
    return Tuning(get_field("model", str), get_strings("checksums"), get_field("target", str), threads, tuned)
