"""The programs of one partition, in this process and in the disk cache."""

from __future__ import annotations

from ...compiler.routine_sets import load_driver
from ...compiler.settings import Settings
from ...compiler.workers.background import BackgroundCompilation
from ...runtime.cache.disk_cache import CacheEntry
from ...runtime.executable import CompiledProgram
from ...runtime.program import Program, deserialize_value, load_program, serialize_value
from ..host.subgraph import Subgraph
from ..options import Options
from ..status import ProgramCounter
from .partition_spec import PartitionSpec


class ProgramCache:
    """A partition's loaded and compiling programs, by key.

    The disk cache names a program by its graph. An index entry maps the model and a key to that name, so that a warm
    start converts nothing. `model_identity` identifies the subgraph with its weights, and `partition_key` identifies
    the partition, the host and the settings.
    """

    def __init__(self, model_identity: str, partition_key: str, settings: Settings) -> None:
        self.model_identity = model_identity
        self._partition_key = partition_key
        self._settings = settings
        self.loaded: dict[object, CompiledProgram] = {}
        self.compiling: dict[object, BackgroundCompilation] = {}
        self.counter = ProgramCounter()

    def clone_for_model(self, model_identity: str) -> ProgramCache:
        """Return an empty cache for the same partition with other weights. It shares this cache's counter."""
        cache = ProgramCache(model_identity, self._partition_key, self._settings)
        cache.counter = self.counter
        return cache

    def find(self, key: object) -> CompiledProgram | None:
        """Return the program for `key`, loading it from the disk cache if necessary."""
        if key not in self.loaded:
            contents = self._get_index_entry(key).read()
            if contents is not None:
                program = load_program(self._settings.cache_directory, deserialize_value(contents))
                if program:
                    self._load(key, program)
        return self.loaded.get(key)

    def add(self, key: object, program_name: str, program: Program) -> CompiledProgram:
        """Load `program` for `key`, and index it if the disk cache has it under `program_name`."""
        if program.cache_files:
            entry = self._get_index_entry(key)
            old_contents = entry.read()
            if old_contents is None or deserialize_value(old_contents) != program_name:
                contents = serialize_value(program_name)
                entry.write(len(contents), lambda: [contents])
        return self._load(key, program)

    def _load(self, key: object, program: Program) -> CompiledProgram:
        self.counter.count += 1
        compiled = CompiledProgram(program, self._settings.target.name, load_driver(self._settings.cache_directory))
        self.loaded[key] = compiled
        return compiled

    def _get_index_entry(self, key: object) -> CacheEntry:
        return CacheEntry(self._settings.cache_directory, "index", f"{self.model_identity} {self._partition_key} {key}")


def create_program_cache(subgraph: Subgraph, spec: PartitionSpec, options: Options) -> ProgramCache:
    """Return an empty cache for `spec`, whose key omits the fields that do not affect its programs."""
    canonical_spec = spec._replace(shared_nodes=frozenset(), is_later_phase=False)
    return ProgramCache(subgraph.identity, f"{canonical_spec} {subgraph.host} {options.settings.key}", options.settings)
